package loader

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/windows"

	"executorch_go/internal/system"
)

// Views start at multiples of the allocation granularity, not of the page size.
const mapGranularity = 64 << 10

var prefetchVirtualMemory = windows.NewLazySystemDLL("kernel32.dll").NewProc("PrefetchVirtualMemory")

// openForReading lets others read and delete, but not write: a loaded file cannot be rewritten in place.
func openForReading(path string) (*os.File, error) {
	wide, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	handle, err := windows.CreateFile(wide, windows.GENERIC_READ, windows.FILE_SHARE_READ|windows.FILE_SHARE_DELETE,
		nil, windows.OPEN_EXISTING, windows.FILE_ATTRIBUTE_NORMAL, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(handle), path), nil
}

func readAt(descriptor uintptr, dst []byte, offset int64) (int, error) {
	var count uint32
	position := windows.Overlapped{Offset: uint32(offset), OffsetHigh: uint32(offset >> 32)}
	err := windows.ReadFile(windows.Handle(descriptor), dst, &count, &position)
	if errors.Is(err, windows.ERROR_HANDLE_EOF) {
		return 0, nil
	}
	return int(count), err
}

func mapFile(descriptor uintptr, offset, size int64, private bool) ([]byte, func(), error) {
	protection, access := uint32(windows.PAGE_READONLY), uint32(windows.FILE_MAP_READ)
	if private {
		protection, access = windows.PAGE_WRITECOPY, windows.FILE_MAP_COPY
	}
	mapping, err := windows.CreateFileMapping(windows.Handle(descriptor), nil, protection, 0, 0, nil)
	if err != nil {
		return nil, nil, err
	}
	// The view keeps the mapping object alive.
	defer func() { _ = windows.CloseHandle(mapping) }()
	address, err := windows.MapViewOfFile(mapping, access, uint32(offset>>32), uint32(offset), uintptr(size))
	if err != nil {
		return nil, nil, err
	}
	return system.SliceAt[byte](address, size), func() { _ = windows.UnmapViewOfFile(address) }, nil
}

func allocatePages(size int64) ([]byte, func(), error) {
	address, err := windows.VirtualAlloc(0, uintptr(size), windows.MEM_COMMIT|windows.MEM_RESERVE, windows.PAGE_READWRITE)
	if err != nil {
		return nil, nil, err
	}
	return system.SliceAt[byte](address, size), func() { _ = windows.VirtualFree(address, 0, windows.MEM_RELEASE) }, nil
}

func lockPages(data []byte) error {
	return windows.VirtualLock(system.AddressOf(data), uintptr(len(data)))
}

func lockLimit() string { return "the process's minimum working set (SetProcessWorkingSetSize)" }

func adviseInOrder(data []byte) { readAhead(data) }

const evictionKeepsWrites = true

// evictPages unlocks pages that are not locked, which takes them out of the working set, and then reports an error.
func evictPages(data []byte) { _ = windows.VirtualUnlock(system.AddressOf(data), uintptr(len(data))) }

func readAhead(data []byte) {
	entry := struct{ address, size uintptr }{system.AddressOf(data), uintptr(len(data))}
	_, _, _ = prefetchVirtualMemory.Call(uintptr(windows.CurrentProcess()), 1, uintptr(unsafe.Pointer(&entry)), 0)
}
