package system

import (
	"unsafe"

	"golang.org/x/sys/windows"
)

// memoryStatus is MEMORYSTATUSEX.
type memoryStatus struct {
	length, _      uint32
	_, physical    uint64
	_, committable uint64
	_, _, _        uint64
}

var globalMemoryStatus = windows.NewLazySystemDLL("kernel32.dll").NewProc("GlobalMemoryStatusEx")

func available() (free, swap int64) {
	status := memoryStatus{length: uint32(unsafe.Sizeof(memoryStatus{}))}
	if succeeded, _, _ := globalMemoryStatus.Call(uintptr(unsafe.Pointer(&status))); succeeded == 0 {
		return unlimited, 0
	}
	return int64(status.physical), max(0, int64(status.committable)-int64(status.physical))
}
