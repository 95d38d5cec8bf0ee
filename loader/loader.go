// Package loader reads ranges of bytes from a mapping, a file or memory.
package loader

import (
	"sync"
	"sync/atomic"

	"executorch_go/fault"
)

// Loader is a source of bytes whose length is fixed when it is opened. It is safe for concurrent use.
type Loader interface {
	// Name identifies the source in errors.
	Name() string
	Size() int64
	// Load returns a range that the caller must not write to, and must free. It outlives the loader.
	Load(offset, size int64) (*Buffer, error)
	// LoadPrivate is Load for a range that the caller may write to. A write reaches nothing else.
	LoadPrivate(offset, size int64) (*Buffer, error)
	// LoadInto fills dst from the given offset.
	LoadInto(offset int64, dst []byte) error
	// Close releases the source. Closing twice does nothing.
	Close() error
}

// Buffer is a loaded range, owned by whoever asked for it.
type Buffer struct {
	data    []byte
	release func()
	freed   atomic.Bool
	// pages is nil if the buffer takes no advice. advising keeps it from being unmapped meanwhile.
	pages    *pages
	advising sync.RWMutex
}

// Bytes returns the range, which is valid until Free. It is nil afterwards.
func (b *Buffer) Bytes() []byte {
	if b.freed.Load() {
		return nil
	}
	return b.data
}

// Free releases the range. Freeing twice does nothing.
func (b *Buffer) Free() {
	b.advising.Lock()
	defer b.advising.Unlock()
	if !b.freed.Swap(true) && b.release != nil {
		b.release()
	}
}

func checkRange(source interface {
	Name() string
	Size() int64
}, offset, size int64) error {
	if offset < 0 || size < 0 || offset > source.Size() || size > source.Size()-offset {
		return fault.InvalidArgument.Errorf("%q: %d bytes at offset %d lie outside its %d bytes",
			source.Name(), size, offset, source.Size())
	}
	return nil
}

func errClosed(name string) error { return fault.InvalidState.Errorf("%q is closed", name) }
