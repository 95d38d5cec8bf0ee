package loader

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"sync"
	"syscall"
	"time"

	"executorch_go/fault"
)

const (
	// maxRead stays under what one read may move on any system.
	maxRead = 1 << 30
	// timestampTick covers the coarsest clock that kernels stamp files with.
	timestampTick = 12 * time.Millisecond
)

// File loads by reading into new memory.
type File struct {
	path   string
	opened fs.FileInfo

	// Calls hold the read lock, so that Close cannot take the descriptor from under them.
	mu   sync.RWMutex
	file *os.File
}

// OpenFile opens a regular file, following symbolic links.
func OpenFile(path string) (*File, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil, fault.AccessFailed.Errorf("%q is a folder, not a file", path)
	} else if err == nil && !info.Mode().IsRegular() {
		return nil, fault.AccessFailed.Errorf("%q is not a regular file", path)
	}
	file, err := openForReading(path)
	if err != nil {
		return nil, fault.AccessFailed.Errorf("cannot open %q: %w", path, withoutPath(err))
	}
	info, err := file.Stat()
	if err != nil {
		return nil, errors.Join(fault.AccessFailed.Errorf("cannot examine %q: %w", path, withoutPath(err)), file.Close())
	}
	// A rewrite in the same tick as the last write would keep the timestamp and go unseen.
	if age := time.Since(info.ModTime()); age >= 0 && age < timestampTick {
		time.Sleep(timestampTick - age)
	}
	return &File{path: path, opened: info, file: file}, nil
}

// withoutPath drops the unquoted path that package os puts in its errors.
func withoutPath(err error) error {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return failure.Err
	}
	return err
}

// Name implements Loader.
func (f *File) Name() string { return f.path }

// Size implements Loader.
func (f *File) Size() int64 { return f.opened.Size() }

// Stamp returns the descriptor, valid until Close, and the modification time that the file had
// when it was opened. With Size, they let a caller notice a rewrite without calling the loader.
func (f *File) Stamp() (descriptor uintptr, modified time.Time) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	return f.file.Fd(), f.opened.ModTime()
}

// Load implements Loader.
func (f *File) Load(offset, size int64) (*Buffer, error) { return loadCopy(f, offset, size) }

// LoadPrivate implements Loader.
func (f *File) LoadPrivate(offset, size int64) (*Buffer, error) { return loadCopy(f, offset, size) }

// LoadInto implements Loader with positioned reads straight into dst.
func (f *File) LoadInto(offset int64, dst []byte) error {
	return f.use(offset, int64(len(dst)), func(descriptor uintptr) error {
		for len(dst) > 0 {
			count, err := sys.readAt(descriptor, dst[:min(len(dst), maxRead)], offset)
			if errors.Is(err, syscall.EINTR) {
				continue
			}
			if err == nil && count == 0 {
				err = io.ErrUnexpectedEOF
			}
			if err != nil {
				return fault.AccessFailed.Errorf("cannot read %q at offset %d: %w", f.path, offset, err)
			}
			dst, offset = dst[count:], offset+int64(count)
		}
		return nil
	})
}

// use calls work if the file is open, unchanged and holds the range.
func (f *File) use(offset, size int64, work func(descriptor uintptr) error) error {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if f.file == nil {
		return errClosed(f.path)
	}
	if err := checkRange(f, offset, size); err != nil {
		return err
	}
	now, err := f.file.Stat()
	if err != nil {
		return fault.AccessFailed.Errorf("cannot examine %q: %w", f.path, withoutPath(err))
	}
	if now.Size() != f.opened.Size() || !now.ModTime().Equal(f.opened.ModTime()) {
		return fault.InvalidState.Errorf("%q changed since it was loaded; load it again", f.path)
	}
	return work(f.file.Fd())
}

// Close implements Loader.
func (f *File) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.file == nil {
		return nil
	}
	err := f.file.Close()
	f.file = nil
	return err
}
