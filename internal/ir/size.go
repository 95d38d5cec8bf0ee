package ir

import (
	"math"
	"slices"

	"executorch_go/program"
)

// NoBound is the bound of a size that may be any number.
const NoBound = math.MaxInt64

// Symbol stands for a size that is known only during a call. Within one call, or one pass of a loop,
// it is the same number wherever it appears.
type Symbol struct {
	Bound int64
}

// Size is the length of one dimension: a symbol, or else a fixed number. Sizes that are == are the same length.
type Size struct {
	Symbol *Symbol
	Fixed  int64
}

// Bound is the most that the size can be.
func (s Size) Bound() int64 {
	if s.Symbol != nil {
		return s.Symbol.Bound
	}
	return s.Fixed
}

// unrelatedSizes is all that a file says of a dynamic tensor. It does not even say which sizes vary.
func unrelatedSizes(declared *program.Tensor) []Size {
	shape := make([]Size, len(declared.Sizes))
	for dim, bound := range declared.Sizes {
		if declared.Unbounded {
			bound = NoBound
		}
		shape[dim].Symbol = &Symbol{Bound: bound}
	}
	return shape
}

// IsDynamic reports whether the value is a tensor whose shape may differ between calls.
func (v *Value) IsDynamic() bool { return v.Tensor != nil && v.Tensor.Dynamic }

// Shape returns a tensor's sizes in a new slice. It is nil for any other value.
func (v *Value) Shape() []Size {
	if v.Tensor == nil || v.Tensor.Dynamic {
		return slices.Clone(v.dynamicShape)
	}
	shape := make([]Size, len(v.Tensor.Sizes))
	for dim, size := range v.Tensor.Sizes {
		shape[dim].Fixed = size
	}
	return shape
}

// SetSize records what one size of a dynamic tensor is known to be.
func (v *Value) SetSize(dim int, size Size) {
	if size.Symbol != nil {
		size.Symbol.Bound = min(size.Symbol.Bound, v.dynamicShape[dim].Bound())
	}
	v.dynamicShape[dim] = size
}

// SameShape reports whether two values are tensors that have equal sizes in every call.
func SameShape(a, b *Value) bool {
	return a.Tensor != nil && b.Tensor != nil && slices.Equal(a.Shape(), b.Shape())
}
