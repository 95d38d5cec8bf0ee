package loader

import (
	"encoding/binary"
	"os"
	"slices"

	"executorch_go/internal/system"
)

// The bits of a page's entry in pagemap, from the kernel's Documentation/admin-guide/mm/pagemap.rst.
const isOfFile, isSwapped, isPresent = 1 << 61, 1 << 62, 1 << 63

// hasNoCopiedPage looks for the pages of a private mapping that a write has made the process's own.
func hasNoCopiedPage(data []byte) bool {
	const entryBytes, entriesAtOnce = 8, 8192
	pagemap, err := os.Open("/proc/self/pagemap")
	if err != nil {
		return false
	}
	defer func() { _ = pagemap.Close() }()

	start := int64(system.AddressOf(data))
	end := (start+int64(len(data))-1)/mapGranularity + 1
	room := make([]byte, entryBytes*entriesAtOnce)
	for page := start / mapGranularity; page < end; page += entriesAtOnce {
		entries := room[:entryBytes*min(entriesAtOnce, end-page)]
		if _, err := pagemap.ReadAt(entries, entryBytes*page); err != nil {
			return false
		}
		for entry := range slices.Chunk(entries, entryBytes) {
			if bits := binary.NativeEndian.Uint64(entry); bits&(isPresent|isSwapped) != 0 && bits&isOfFile == 0 {
				return false
			}
		}
	}
	return true
}
