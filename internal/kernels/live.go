package kernels

import (
	"bytes"

	"executorch_go/tensor"
)

// Range is from First up to End.
type Range struct{ First, End int }

// Count is its length.
func (r Range) Count() int { return r.End - r.First }

// Live says which tokens of a batch need work. A kernel that is given one reads no others, and gives zeros for them.
type Live struct {
	// Ranges has the positions for each sequence.
	Ranges []Range
	Length int
}

// LiveIn reads a dense matrix of bools, with a row for each sequence. Tokens between two live ones are live.
func LiveIn(t Tensor) (live Live, fits bool) {
	if t.DType != tensor.Bool || len(t.Data) == 0 || len(t.Sizes) != 2 || t.Stride(-1) != 1 {
		return Live{}, false
	}
	live.Length = t.Size(-1)
	for sequence := range t.Size(-2) {
		row := t.Matrix(0).From(sequence, 0).Data[:live.Length]
		end := len(bytes.TrimRight(row, "\x00"))
		live.Ranges = append(live.Ranges, Range{First: end - len(bytes.TrimLeft(row[:end], "\x00")), End: end})
	}
	return live, true
}

// Narrowed is a range of one dimension, which is counted from the end. The range must not be empty.
func (t Tensor) Narrowed(fromEnd int, to Range) Tensor {
	if t.Data == nil {
		return t
	}
	dim := len(t.Sizes) + fromEnd
	t.Data = t.Data[to.First*t.Strides[dim]*int(t.DType.Size()):]
	t.Sizes = append([]int(nil), t.Sizes...)
	t.Sizes[dim] = to.Count()
	return t
}
