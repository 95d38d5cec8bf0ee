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

// memoryCounters is PROCESS_MEMORY_COUNTERS.
type memoryCounters struct {
	length, _                  uint32
	peakWorkingSet, workingSet uintptr
	_                          [6]uintptr
}

var (
	kernel32           = windows.NewLazySystemDLL("kernel32.dll")
	globalMemoryStatus = kernel32.NewProc("GlobalMemoryStatusEx")
	processMemoryInfo  = kernel32.NewProc("K32GetProcessMemoryInfo")
)

func available() (free, swap int64) {
	status := memoryStatus{length: uint32(unsafe.Sizeof(memoryStatus{}))}
	if succeeded, _, _ := globalMemoryStatus.Call(uintptr(unsafe.Pointer(&status))); succeeded == 0 {
		return unlimited, 0
	}
	return int64(status.physical), max(0, int64(status.committable)-int64(status.physical))
}

// ResidentSize is the working set.
func ResidentSize() Resident {
	counters := memoryCounters{length: uint32(unsafe.Sizeof(memoryCounters{}))}
	_, _, _ = processMemoryInfo.Call(uintptr(windows.CurrentProcess()), uintptr(unsafe.Pointer(&counters)), uintptr(counters.length))
	return Resident{Now: int64(counters.workingSet), Peak: int64(counters.peakWorkingSet)}
}
