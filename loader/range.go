package loader

import "io"

// Range is a run of bytes in a loader, not yet read.
type Range struct {
	Source       Loader
	Offset, Size int64
}

// Load loads the whole range.
func (r Range) Load() (*Buffer, error) { return r.Source.Load(r.Offset, r.Size) }

// ReadAt implements io.ReaderAt through LoadInto.
func (r Range) ReadAt(dst []byte, offset int64) (int, error) {
	if offset < 0 || offset > r.Size {
		return 0, io.EOF
	}
	count := int(min(int64(len(dst)), r.Size-offset))
	if err := r.Source.LoadInto(r.Offset+offset, dst[:count]); err != nil {
		return 0, err
	}
	if count < len(dst) {
		return count, io.EOF
	}
	return count, nil
}

// Part returns size bytes from an offset in the range, if they fit. A file supplies both numbers.
func (r Range) Part(offset, size uint64) (part Range, fits bool) {
	if offset > uint64(r.Size) || size > uint64(r.Size)-offset {
		return Range{}, false
	}
	return Range{Source: r.Source, Offset: r.Offset + int64(offset), Size: int64(size)}, true
}

// Whole is all of a loader.
func Whole(source Loader) Range { return Range{Source: source, Size: source.Size()} }
