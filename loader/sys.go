package loader

// sys is the contract that each operating system's file fulfils. Tests replace members to make them fail.
var sys = struct {
	// readAt makes one positioned read. It returns 0 bytes at the end of the file.
	readAt func(descriptor uintptr, dst []byte, offset int64) (int, error)
	// mapFile maps from a multiple of mapGranularity: read-only and shared, or else copy-on-write.
	mapFile func(descriptor uintptr, offset, size int64, private bool) (data []byte, unmap func(), err error)
	// allocate returns zeroed pages.
	allocate func(size int64) (data []byte, release func(), err error)
	// lock keeps the pages under data in memory until they are unmapped.
	lock func(data []byte) error
	// These are hints, so they cannot fail. advise is readAhead for a range that will be read in order.
	advise, readAhead, evict func(data []byte)
}{readAt, mapFile, allocatePages, lockPages, adviseInOrder, readAhead, evictPages}
