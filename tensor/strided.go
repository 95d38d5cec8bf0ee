package tensor

import (
	"io"
	"slices"
)

// Strided reads a tensor with any strides as the dense bytes of Layout, a piece at a time.
type Strided struct {
	Layout Layout
	// Memory holds every element, and Origin is where the element at index 0, 0, ... starts in it.
	Memory []byte
	Origin int64
	// ByteStrides may be zero or negative.
	ByteStrides []int64
}

// ReadAt implements io.ReaderAt.
func (s Strided) ReadAt(dst []byte, offset int64) (int, error) {
	total := s.Layout.Bytes()
	if offset >= total {
		return 0, io.EOF
	}
	count := min(int64(len(dst)), total-offset)
	run, outer := s.runs()

	var index [MaxRank]int64
	at, remaining := s.Origin, offset/run
	for i, dim := range slices.Backward(outer) {
		index[i], remaining = remaining%s.Layout.Sizes[dim], remaining/s.Layout.Sizes[dim]
		at += index[i] * s.ByteStrides[dim]
	}
	for rest, skip := dst[:count], offset%run; len(rest) > 0; skip = 0 {
		rest = rest[copy(rest, s.Memory[at+skip:at+run]):]
		for i := len(outer) - 1; i >= 0; i-- {
			dim := outer[i]
			at += s.ByteStrides[dim]
			if index[i]++; index[i] < s.Layout.Sizes[dim] {
				break
			}
			at -= index[i] * s.ByteStrides[dim]
			index[i] = 0
		}
	}
	if count < int64(len(dst)) {
		return int(count), io.EOF
	}
	return int(count), nil
}

// Dense returns the bytes in place, or nil if they need reordering.
func (s Strided) Dense() []byte {
	if run, outer := s.runs(); len(outer) == 0 {
		return s.Memory[s.Origin : s.Origin+run]
	}
	return nil
}

// runs splits the dimensions into the inner ones, whose bytes are adjacent, and the rest.
func (s Strided) runs() (run int64, outer []int) {
	run, outer = s.Layout.DType.Size(), s.Layout.DimOrder
	for len(outer) > 0 {
		dim := outer[len(outer)-1]
		if s.Layout.Sizes[dim] != 1 && s.ByteStrides[dim] != run {
			break
		}
		run, outer = run*s.Layout.Sizes[dim], outer[:len(outer)-1]
	}
	return run, outer
}
