package loader

import (
	"sync"
	"sync/atomic"

	"executorch_go/fault"
	"executorch_go/internal/system/guard"
)

// Mode says how an Mmap keeps loaded pages in memory. The numbers are ExecuTorch's.
type Mode int

const (
	// NoLock reads pages when they are first touched, and lets the system evict them.
	NoLock Mode = iota
	// Lock keeps a buffer's pages in memory until it is freed. A refused lock fails the load.
	Lock
	// LockIgnoreErrors is Lock, but a refused lock leaves the buffer unlocked.
	LockIgnoreErrors
	// Advise asks the system to read each loaded range ahead.
	Advise
)

// Mmap loads by mapping, so that all readers of a file share one copy in the page cache.
// Its LoadInto is the file's: a read with no mapping in between.
type Mmap struct {
	*File
	mode Mode

	wholeMu sync.Mutex
	whole   *sharedMapping
}

// sharedMapping lives until the loader is closed and its last buffer is freed.
type sharedMapping struct {
	*Buffer
	users atomic.Int64
}

func (s *sharedMapping) leave() {
	if s.users.Add(-1) == 0 {
		s.Free()
	}
}

// OpenMmap opens a file as OpenFile does. Nothing is mapped until the first Load.
func OpenMmap(path string, mode Mode) (*Mmap, error) {
	if mode < NoLock || mode > Advise {
		return nil, fault.InvalidArgument.Errorf("unknown mmap mode %d", mode)
	}
	file, err := OpenFile(path)
	if err != nil {
		return nil, err
	}
	return &Mmap{File: file, mode: mode}, nil
}

func (m *Mmap) locks() bool { return m.mode == Lock || m.mode == LockIgnoreErrors }

// Load implements Loader. It copies nothing.
func (m *Mmap) Load(offset, size int64) (buffer *Buffer, err error) {
	err = m.use(offset, size, func(descriptor uintptr) (err error) {
		switch {
		case size == 0:
			buffer = &Buffer{data: []byte{}}
		case m.locks():
			buffer, err = m.mapLocked(descriptor, offset, size)
		default:
			buffer, err = m.viewOfWhole(descriptor, offset, size)
		}
		return err
	})
	return buffer, err
}

// LoadPrivate implements Loader with a copy-on-write mapping. Small, unlocked ranges are copied.
func (m *Mmap) LoadPrivate(offset, size int64) (buffer *Buffer, err error) {
	if size == 0 || size < smallRange && !m.locks() {
		return loadCopy(m, offset, size)
	}
	err = m.use(offset, size, func(descriptor uintptr) error {
		private, err := m.mapRange(descriptor, offset, size, true)
		if err != nil || !m.locks() {
			buffer = private
			return err
		}
		// Locking a writable private mapping would copy it. A read-only twin pins the same pages.
		twin, err := m.mapLocked(descriptor, offset, size)
		if err != nil {
			private.Free()
			return err
		}
		buffer = &Buffer{data: private.data, release: func() { private.Free(); twin.Free() }}
		return nil
	})
	if err == nil && m.mode == Advise {
		sys.advise(buffer.data)
	}
	return buffer, err
}

func (m *Mmap) viewOfWhole(descriptor uintptr, offset, size int64) (*Buffer, error) {
	m.wholeMu.Lock()
	defer m.wholeMu.Unlock()
	if m.whole == nil {
		mapped, err := m.mapRange(descriptor, 0, m.Size(), false)
		if err != nil {
			return nil, err
		}
		m.whole = &sharedMapping{Buffer: mapped}
		m.whole.users.Store(1)
	}
	m.whole.users.Add(1)
	view := m.whole.data[offset : offset+size : offset+size]
	if m.mode == Advise {
		sys.advise(view)
	}
	return &Buffer{data: view, release: m.whole.leave, pages: m.whole.pages}, nil
}

// mapLocked gives the range its own mapping: locks do not nest, so neighbours must not share a page's.
func (m *Mmap) mapLocked(descriptor uintptr, offset, size int64) (*Buffer, error) {
	buffer, err := m.mapRange(descriptor, offset, size, false)
	if err != nil {
		return nil, err
	}
	if err := sys.lock(buffer.data); err != nil && m.mode == Lock {
		buffer.Free()
		return nil, fault.NotSupported.Errorf("cannot lock %d bytes of %q in memory: %w; raise %s, or load without locking",
			size, m.path, err, lockLimit())
	}
	return buffer, nil
}

func (m *Mmap) mapRange(descriptor uintptr, offset, size int64, private bool) (*Buffer, error) {
	lead := offset % mapGranularity
	data, unmap, err := sys.mapFile(descriptor, offset-lead, lead+size, private)
	if err != nil {
		return nil, fault.AccessFailed.Errorf("cannot map %d bytes of %q: %w", size, m.path, err)
	}
	forget := guard.Register(m.path, data)
	buffer := &Buffer{data: data[lead:], release: func() { forget(); unmap() }}
	if !m.locks() {
		buffer.pages = &pages{mapping: data, isPrivate: private}
	}
	return buffer, nil
}

// Close implements Loader.
func (m *Mmap) Close() error {
	err := m.File.Close()
	m.wholeMu.Lock()
	defer m.wholeMu.Unlock()
	if m.whole != nil {
		m.whole.leave()
		m.whole = nil
	}
	return err
}
