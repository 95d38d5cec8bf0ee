package chain

import (
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
)

// Slice is the positions of one dimension from First up to End. Both are within it.
type Slice struct {
	Dim   int `json:"dim"`
	First int `json:"first"`
	End   int `json:"end"`
}

func (s *Slice) of(t kernels.Tensor) kernels.Tensor {
	t.Sizes = slices.Clone(t.Sizes)
	t.Sizes[s.Dim] = s.End - s.First
	t.Data = t.Data[s.First*t.Strides[s.Dim]*int(t.DType.Size()):]
	return t
}

// rearrange trusts that the declared sizes fit the link.
func (j *job) rearrange(link *Link) {
	source, result := j.tensors[link.Args[0]], link.Results[0]
	view := source
	view.Sizes = j.Tensors[result].Sizes
	switch {
	case link.Reshapes:
		view.Strides = kernels.Regroup(source.Sizes, source.Strides, view.Sizes)
		if view.Strides == nil {
			view = j.reshapedCopy(source, result)
		}
	case link.Expands:
		view.Strides = expanded(source, view.Sizes)
	case link.Order != nil:
		view.Strides = make([]int, len(link.Order))
		for position, dim := range link.Order {
			view.Strides[position] = source.Strides[dim]
		}
	case link.Slice != nil && len(link.Args) == 1:
		view = link.Slice.of(source)
	default:
		view = j.allocated(result)
		copyTensor(view, source)
		if link.Slice != nil {
			copyTensor(link.Slice.of(view), j.tensors[link.Args[1]])
		}
	}
	j.tensors[result] = view
}

// reshapedCopy needs a result that is declared row-major.
func (j *job) reshapedCopy(source kernels.Tensor, result int) kernels.Tensor {
	copied := j.allocated(result)
	target := copied
	target.Sizes, target.Strides = source.Sizes, kernels.Regroup(copied.Sizes, copied.Strides, source.Sizes)
	copyTensor(target, source)
	return copied
}

func expanded(source kernels.Tensor, sizes []int) []int {
	strides := make([]int, len(sizes))
	for dim, size := range source.Sizes {
		if size != 1 {
			strides[len(sizes)-len(source.Sizes)+dim] = source.Strides[dim]
		}
	}
	return strides
}

func copyTensor(to, from kernels.Tensor) {
	for matrix := range from.CountBefore(-2) {
		vector.Copy(to.Matrix(matrix), from.Matrix(matrix), vector.Extent{Rows: from.Size(-2), Columns: from.Size(-1)})
	}
}
