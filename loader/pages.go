package loader

import "executorch_go/internal/system"

const (
	// A read of one page also maps its neighbours, up to a block of this size.
	mappedAtOnce = 2 << 20
	// Linux reads no more for one hint than a device's window, which is this by default.
	readAtOnce = 128 << 10
)

// pages places a buffer in a mapping of a file that is not locked.
type pages struct {
	mapping   []byte
	isPrivate bool
}

// ReadAhead has the system read a part of a mapped buffer into its cache, and returns at once.
func (b *Buffer) ReadAhead(offset, size int64) {
	if b.pages == nil {
		return
	}
	hint := sys.readAhead
	go func() {
		end := min(offset+size, int64(len(b.data)))
		for start := max(0, offset); start < end; start += readAtOnce {
			b.withPart(start, min(readAtOnce, end-start), hint)
		}
	}()
}

// Evict takes a part of a mapped buffer out of the process's resident memory. Its bytes stay as they are, and come back
// from the system's cache or the file at their next use. It does nothing to a locked buffer, or where the system has no
// way that keeps what was written, as for a private mapping on Linux.
func (b *Buffer) Evict(offset, size int64) {
	if b.pages != nil && (!b.pages.isPrivate || evictionKeepsWrites) {
		b.withPart(offset, size, func(part []byte) { sys.evict(b.pages.blocksAround(part)) })
	}
}

// IsUnwritten reports whether a part of a mapped buffer is known to show the file's own pages. Of a private mapping,
// only Linux tells that.
func (b *Buffer) IsUnwritten(offset, size int64) (isUnwritten bool) {
	if b.pages != nil {
		b.withPart(offset, size, func(part []byte) { isUnwritten = !b.pages.isPrivate || hasNoCopiedPage(part) })
	}
	return isUnwritten
}

// withPart keeps the buffer mapped during some work. It skips a part that is empty, out of range or freed.
func (b *Buffer) withPart(offset, size int64, work func(part []byte)) {
	b.advising.RLock()
	defer b.advising.RUnlock()
	if data := b.Bytes(); offset >= 0 && size > 0 && size <= int64(len(data))-offset {
		work(data[offset : offset+size])
	}
}

// blocksAround widens a part to all that reading it may have mapped.
func (p *pages) blocksAround(part []byte) []byte {
	base := system.AddressOf(p.mapping)
	first := system.AddressOf(part)
	start := max(first&^(mappedAtOnce-1), base)
	end := (first + uintptr(len(part)) + mappedAtOnce - 1) &^ (mappedAtOnce - 1)
	return p.mapping[start-base : min(end-base, uintptr(len(p.mapping)))]
}
