package loader

import (
	"sync/atomic"

	"executorch_go/internal/system/guard"
)

// Memory loads from bytes that the caller keeps valid.
type Memory struct {
	name   string
	data   []byte
	closed atomic.Bool
}

// FromBytes returns a loader over data, which it does not copy.
func FromBytes(name string, data []byte) *Memory { return &Memory{name: name, data: data} }

// Name implements Loader.
func (m *Memory) Name() string { return m.name }

// Size implements Loader.
func (m *Memory) Size() int64 { return int64(len(m.data)) }

// Load implements Loader. It copies nothing.
func (m *Memory) Load(offset, size int64) (*Buffer, error) {
	if m.closed.Load() {
		return nil, errClosed(m.name)
	}
	if err := checkRange(m, offset, size); err != nil {
		return nil, err
	}
	return &Buffer{data: m.data[offset : offset+size : offset+size]}, nil
}

// LoadPrivate implements Loader with a copy.
func (m *Memory) LoadPrivate(offset, size int64) (*Buffer, error) { return loadCopy(m, offset, size) }

// LoadInto implements Loader.
func (m *Memory) LoadInto(offset int64, dst []byte) error {
	buffer, err := m.Load(offset, int64(len(dst)))
	if err != nil {
		return err
	}
	// The caller's bytes may be a mapping of their own.
	return guard.Run(func() error {
		copy(dst, buffer.data)
		return nil
	})
}

// Close implements Loader.
func (m *Memory) Close() error {
	m.closed.Store(true)
	return nil
}
