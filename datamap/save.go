package datamap

import (
	"bufio"
	"context"
	"io"
	"path/filepath"

	"executorch_go/internal/system/atomicfile"
	"executorch_go/internal/system/guard"
)

// Progress is told of each run of bytes as it is written. It may be nil.
type Progress func(written int)

// WritePTD streams every item, whatever its tag, as one .ptd. The same items give the same bytes.
func (s *Store) WritePTD(ctx context.Context, dst io.Writer) error {
	return guard.Run(func() error { return writePTD(dst, s.itemsAndMetadata(), s.alignment, newReader(ctx.Err)) })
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

// SaveFolder saves one .ptd for each tag and returns their paths. It replaces all of those files, or none.
func (s *Store) SaveFolder(ctx context.Context, folder string, progress Progress) ([]string, error) {
	draft, err := atomicfile.NewDraft(folder)
	if err != nil {
		return nil, err
	}
	defer func() { _ = draft.Close() }()
	names, parts := []string{}, map[string]*Store{}
	for _, item := range s.items {
		name := item.Tag + ".ptd"
		if parts[name] == nil {
			names, parts[name] = append(names, name), &Store{alignment: s.alignment}
		}
		parts[name].items = append(parts[name].items, item)
	}
	paths := []string{}
	for _, name := range names {
		write := buffered(progress, func(dst io.Writer) error { return parts[name].WritePTD(ctx, dst) })
		if err := draft.Write(name, write); err != nil {
			return nil, err
		}
		paths = append(paths, filepath.Join(folder, name))
	}
	if err := draft.Publish(""); err != nil {
		return nil, err
	}
	return paths, nil
}

func save(path string, progress Progress, write func(io.Writer) error) error {
	return atomicfile.Write(path, buffered(progress, write))
}

func buffered(progress Progress, write func(io.Writer) error) func(io.Writer) error {
	return func(file io.Writer) error {
		buffer := bufio.NewWriterSize(reporting{file, progress}, 64<<10)
		if err := write(buffer); err != nil {
			return err
		}
		return buffer.Flush()
	}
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
