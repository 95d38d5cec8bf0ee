package tensor

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// MaxRank is the most dimensions that a tensor may have.
const MaxRank = 16

// Layout is a dense tensor's element type, shape and memory order.
type Layout struct {
	DType DType   `json:"dtype"`
	Sizes []int64 `json:"sizes"`
	// DimOrder lists the dimensions from outermost to innermost.
	DimOrder []int `json:"dim_order"`
}

// Contiguous returns the row-major layout of a shape.
func Contiguous(dtype DType, sizes ...int64) Layout {
	order := make([]int, len(sizes))
	for dim := range order {
		order[dim] = dim
	}
	return Layout{DType: dtype, Sizes: append([]int64{}, sizes...), DimOrder: order}
}

// Check reports what is wrong with a layout. The other methods need a layout that passes.
func (l Layout) Check() error {
	switch {
	case !l.DType.Valid():
		return fmt.Errorf("unknown %v", l.DType)
	case len(l.Sizes) > MaxRank:
		return fmt.Errorf("rank %d is past the limit of %d", len(l.Sizes), MaxRank)
	case len(l.DimOrder) != len(l.Sizes):
		return fmt.Errorf("the dim order has %d entries for rank %d", len(l.DimOrder), len(l.Sizes))
	}
	var seen [MaxRank]bool
	for _, dim := range l.DimOrder {
		if dim < 0 || dim >= len(l.Sizes) || seen[dim] {
			return fmt.Errorf("dim order %v is not a permutation", l.DimOrder)
		}
		seen[dim] = true
	}
	for _, size := range l.Sizes {
		if size < 0 || size > math.MaxInt32 {
			return fmt.Errorf("size %d in %v is outside 0 to %d", size, l.Sizes, math.MaxInt32)
		}
	}
	return nil
}

// Count is the number of elements. It saturates, since an exporter may declare a vast upper bound.
func (l Layout) Count() int64 {
	count := int64(1)
	for _, size := range l.Sizes {
		count = saturatingProduct(count, size)
	}
	return count
}

// Bytes is the length of the data. It saturates as Count does.
func (l Layout) Bytes() int64 { return saturatingProduct(l.Count(), l.DType.Size()) }

func saturatingProduct(a, b int64) int64 {
	if b != 0 && a > math.MaxInt64/b {
		return math.MaxInt64
	}
	return a * b
}

// Strides gives each dimension's step in elements.
func (l Layout) Strides() []int64 {
	strides := make([]int64, len(l.Sizes))
	stride := int64(1)
	for _, dim := range slices.Backward(l.DimOrder) {
		strides[dim] = stride
		stride = saturatingProduct(stride, max(l.Sizes[dim], 1))
	}
	return strides
}

// IsContiguous reports whether the elements lie in row-major order.
func (l Layout) IsContiguous() bool { return slices.IsSorted(l.significantOrder()) }

// Equal reports whether two layouts put the same elements at the same places.
func (l Layout) Equal(other Layout) bool {
	return l.DType == other.DType && slices.Equal(l.Sizes, other.Sizes) &&
		slices.Equal(l.significantOrder(), other.significantOrder())
}

// significantOrder leaves out dimensions of size 1, which exporters place anywhere in the order.
func (l Layout) significantOrder() []int {
	if l.Count() == 0 {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(l.DimOrder), func(dim int) bool { return l.Sizes[dim] == 1 })
}

func (l Layout) String() string {
	text := l.DType.String() + commaList(l.Sizes)
	if !l.IsContiguous() {
		text += " in dim order " + commaList(l.DimOrder)
	}
	return text
}

func commaList(numbers any) string { return strings.ReplaceAll(fmt.Sprint(numbers), " ", ", ") }
