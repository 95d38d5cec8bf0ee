package loader

import (
	"errors"
	"io"
	"sync/atomic"
)

// Reader loads bytes that are fetched or worked out when they are asked for. Each load is a copy.
type Reader struct {
	name   string
	source io.ReaderAt
	size   int64
	closed atomic.Bool
}

// FromReader returns a loader over the first size bytes of a source, which it never closes.
func FromReader(name string, source io.ReaderAt, size int64) *Reader {
	return &Reader{name: name, source: source, size: size}
}

// Name implements Loader.
func (r *Reader) Name() string { return r.name }

// Size implements Loader.
func (r *Reader) Size() int64 { return r.size }

// Load implements Loader.
func (r *Reader) Load(offset, size int64) (*Buffer, error) { return loadCopy(r, offset, size) }

// LoadPrivate implements Loader.
func (r *Reader) LoadPrivate(offset, size int64) (*Buffer, error) { return loadCopy(r, offset, size) }

// LoadInto implements Loader.
func (r *Reader) LoadInto(offset int64, dst []byte) error {
	if r.closed.Load() {
		return errClosed(r.name)
	}
	if err := checkRange(r, offset, int64(len(dst))); err != nil || len(dst) == 0 {
		return err
	}
	count, err := r.source.ReadAt(dst, offset)
	if count == len(dst) && errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// Close implements Loader.
func (r *Reader) Close() error {
	r.closed.Store(true)
	return nil
}
