package loader

import (
	"unsafe"

	"executorch_go/fault"
)

const (
	// copyAlignment suits every element type and vector width.
	copyAlignment = 64
	// Below this size a range is not worth a mapping of its own: a process may hold only so many.
	smallRange = 64 << 10
)

// loadCopy reads a range into new, aligned memory.
func loadCopy(source Loader, offset, size int64) (*Buffer, error) {
	if err := checkRange(source, offset, size); err != nil {
		return nil, err
	}
	buffer, err := allocate(size)
	if err != nil {
		return nil, fault.MemoryAllocationFailed.Errorf("%q: cannot allocate %d bytes: %w", source.Name(), size, err)
	}
	if err := source.LoadInto(offset, buffer.data); err != nil {
		buffer.Free()
		return nil, err
	}
	return buffer, nil
}

// allocate keeps large buffers off Go's heap, where a failure is fatal and freeing waits for a collection.
func allocate(size int64) (*Buffer, error) {
	if size >= smallRange {
		data, release, err := sys.allocate(size)
		return &Buffer{data: data, release: release}, err
	}
	padded := make([]byte, size+copyAlignment)
	skip := int64(-uintptr(unsafe.Pointer(&padded[0])) % copyAlignment)
	return &Buffer{data: padded[skip : skip+size : skip+size]}, nil
}
