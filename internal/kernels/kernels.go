// Package kernels has what the fused kernels in the packages below it share.
//
// A kernel reads tensors of any strides, computes in float32, and writes results that its caller has allocated.
// Those depend on the operands and the processor, never on the threads.
package kernels

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/parallel"
	"executorch_go/tensor"
)

// Runner is a kernel with its settings.
type Runner interface {
	// Run takes the operands, and then the results.
	Run(tensors []Tensor, team parallel.Team) error
}

// Kernel is a Runner that stands for several nodes, and so must say what it costs.
type Kernel interface {
	Runner
	// Effort estimates a run on tensors of these shapes.
	Effort(shapes [][]int64) Effort
}

// Effort is what planning needs to know of a run.
type Effort struct {
	// Operations is about as many multiplications and additions as a matrix product would do in that time.
	Operations float64
	// SharedBytes is the working memory of the whole run, and ThreadBytes that of each thread.
	SharedBytes, ThreadBytes int64
}

// Call is the settings of a node that runs a kernel. The node's arguments are the operands, then a list of sizes for
// each result, and then whatever else its inner graph reads.
type Call struct {
	Operands int    `json:"operands"`
	Kernel   Kernel `json:"kernel"`
}

func (c Call) String() string { return fmt.Sprint(c.Kernel) }

// ErrMisfit means that a kernel does not take these tensors. The nodes that it stands for must run instead.
var ErrMisfit = errors.New("the tensors do not suit the kernel")

// Number is a float that JSON can hold even if it is infinite.
type Number float32

// MarshalText gives the shortest text that reads back as the same number.
func (n Number) MarshalText() ([]byte, error) {
	return strconv.AppendFloat(nil, float64(n), 'g', -1, 32), nil
}

// UnmarshalText reads what MarshalText wrote.
func (n *Number) UnmarshalText(text []byte) error {
	number, err := strconv.ParseFloat(string(text), 32)
	*n = Number(number)
	return err
}

// Tensor is a view of someone else's memory. Strides count elements, and none is negative.
type Tensor struct {
	Data           []byte
	DType          tensor.DType
	Sizes, Strides []int
}

// Size counts dimensions from the end: -1 is the last. Before the first, every size is 1.
func (t Tensor) Size(fromEnd int) int {
	if dim := len(t.Sizes) + fromEnd; dim >= 0 {
		return t.Sizes[dim]
	}
	return 1
}

// Stride is like Size. It is 1 for a size of 1, where any stride would do.
func (t Tensor) Stride(fromEnd int) int {
	if t.Size(fromEnd) == 1 {
		return 1
	}
	return t.Strides[len(t.Sizes)+fromEnd]
}

// CountBefore is the number of rows for -1, and of matrices for -2.
func (t Tensor) CountBefore(fromEnd int) int {
	count := 1
	for _, size := range t.Sizes[:max(0, len(t.Sizes)+fromEnd)] {
		count *= size
	}
	return count
}

// Matrix is the last two dimensions, at a row-major index over the others.
func (t Tensor) Matrix(index int) vector.Stored {
	offset := 0
	for dim := len(t.Sizes) - 3; dim >= 0; dim-- {
		offset += index % t.Sizes[dim] * t.Strides[dim]
		index /= t.Sizes[dim]
	}
	return vector.Stored{Data: t.Data[offset*int(t.DType.Size()):], DType: t.DType, Stride: t.Stride(-2), Step: t.Stride(-1)}
}

// HasMatrices reports whether the tensor is that many matrices of an extent, and not empty.
func (t Tensor) HasMatrices(count int, e vector.Extent) bool {
	return len(t.Data) > 0 && t.CountBefore(-2) == count && t.Size(-2) == e.Rows && t.Size(-1) == e.Columns
}

// Regroup gives the strides that show the same elements in other sizes, or nil if none do.
func Regroup[Int int | int64](sizes, given, wanted []Int) []Int {
	found := make([]Int, len(wanted))
	// A run is elements that are evenly spaced. It takes in dimensions from the last, and hands them out again.
	length, step := Int(1), Int(1)
	dim := len(sizes) - 1
	for position, size := range slices.Backward(wanted) {
		for ; size > 0 && length%size != 0 && dim >= 0; dim-- {
			if length == 1 {
				step = given[dim]
			} else if sizes[dim] != 1 && given[dim] != length*step {
				return nil
			}
			length *= sizes[dim]
		}
		found[position] = step
		length, step = max(1, length/max(1, size)), step*size
	}
	return found
}
