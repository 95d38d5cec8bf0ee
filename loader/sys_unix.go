//go:build unix

package loader

import (
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

var mapGranularity = int64(os.Getpagesize())

func openForReading(path string) (*os.File, error) { return os.Open(path) }

func readAt(descriptor uintptr, dst []byte, offset int64) (int, error) {
	return unix.Pread(int(descriptor), dst, offset)
}

func mapFile(descriptor uintptr, offset, size int64, private bool) ([]byte, func(), error) {
	if private {
		// Without NORESERVE, a file larger than memory and swap could not be mapped writable.
		return mmap(int(descriptor), offset, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_NORESERVE)
	}
	return mmap(int(descriptor), offset, size, unix.PROT_READ, unix.MAP_SHARED)
}

func allocatePages(size int64) ([]byte, func(), error) {
	return mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
}

func mmap(descriptor int, offset, size int64, protection, flags int) ([]byte, func(), error) {
	data, err := unix.Mmap(descriptor, offset, int(size), protection, flags)
	return data, func() { _ = unix.Munmap(data) }, err
}

func lockPages(data []byte) error { return unix.Mlock(fromPageStart(data)) }

func lockLimit() string {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // fails only for an unknown resource
	return fmt.Sprintf("RLIMIT_MEMLOCK (ulimit -l, now %d KiB)", limit.Cur>>10)
}

func adviseInOrder(data []byte) {
	readAhead(data)
	_ = unix.Madvise(fromPageStart(data), unix.MADV_SEQUENTIAL)
}

func readAhead(data []byte) { _ = unix.Madvise(fromPageStart(data), unix.MADV_WILLNEED) }

// For MADV_DONTNEED, macOS makes pages the first to be taken. Linux unmaps them, and drops a private mapping's copies.
const evictionKeepsWrites = runtime.GOOS == "darwin"

func evictPages(data []byte) { _ = unix.Madvise(fromPageStart(data), unix.MADV_DONTNEED) }

// fromPageStart extends mapped data back to a page boundary, which madvise and POSIX's mlock require.
func fromPageStart(data []byte) []byte {
	first := unsafe.Pointer(unsafe.SliceData(data))
	lead := int(uintptr(first) % uintptr(mapGranularity))
	return unsafe.Slice((*byte)(unsafe.Add(first, -lead)), lead+len(data))
}
