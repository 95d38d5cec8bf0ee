package datamap

import (
	"bufio"
	"context"
	"io"
	"os"
	"path/filepath"

	"executorch_go/fault"
	"executorch_go/internal/atomicfile"
	"executorch_go/internal/guard"
)

// Progress is told of each run of bytes as it is written. It may be nil.
type Progress func(written int)

// WritePTD streams every item, whatever its tag, as one .ptd. The same items give the same bytes.
func (s *Store) WritePTD(ctx context.Context, dst io.Writer) error {
	return guard.Run(func() error { return writePTD(dst, s.items, s.alignment, newReader(ctx.Err)) })
}

// SavePTD is WritePTD to a file. If it fails or is cancelled, the old file is left whole.
func (s *Store) SavePTD(ctx context.Context, path string, progress Progress) error {
	return save(path, progress, func(dst io.Writer) error { return s.WritePTD(ctx, dst) })
}

// SaveSafetensors is SavePTD for the safetensors format, which holds only row-major tensors:
// others are reordered, and a blob is an error.
func (s *Store) SaveSafetensors(ctx context.Context, path string, progress Progress) error {
	return save(path, progress, func(dst io.Writer) error {
		return guard.Run(func() error { return writeSafetensors(dst, s.items, s.metadata, newReader(ctx.Err)) })
	})
}

// SaveFolder saves one .ptd for each tag and returns their paths. Each file is replaced atomically.
func (s *Store) SaveFolder(ctx context.Context, folder string, progress Progress) ([]string, error) {
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return nil, fault.AccessFailed.Errorf("cannot create the folder: %w", err)
	}
	paths, parts := []string{}, map[string]*Store{}
	for _, item := range s.items {
		path := filepath.Join(folder, item.Tag+".ptd")
		if parts[path] == nil {
			paths, parts[path] = append(paths, path), &Store{alignment: s.alignment}
		}
		parts[path].items = append(parts[path].items, item)
	}
	for _, path := range paths {
		if err := parts[path].SavePTD(ctx, path, progress); err != nil {
			return nil, err
		}
	}
	return paths, nil
}

func save(path string, progress Progress, write func(io.Writer) error) error {
	return atomicfile.Write(path, func(file io.Writer) error {
		buffered := bufio.NewWriterSize(reporting{file, progress}, 64<<10)
		if err := write(buffered); err != nil {
			return err
		}
		return buffered.Flush()
	})
}

type reporting struct {
	io.Writer
	progress Progress
}

func (r reporting) Write(data []byte) (int, error) {
	count, err := r.Writer.Write(data)
	if r.progress != nil {
		r.progress(count)
	}
	return count, err
}
