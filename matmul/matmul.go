// Package matmul multiplies rows by a large weight, which it never copies whole. Sums are float32,
// and are taken in an order that depends on the shapes and the processor, never on the threads.
package matmul

import (
	"runtime"
	"strings"
	"unsafe"

	"executorch_go/fault"
	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system"
	"executorch_go/internal/system/parallel"
	"executorch_go/tensor"
)

// Weight is a dense row-major matrix of float32, float16 or bfloat16, at any address.
type Weight struct {
	Data          []byte
	DType         tensor.DType
	Rows, Columns int
}

// Team calls work once on each of its threads, at the same time, and returns when all calls have.
type Team func(work func())

// Goroutines is a Team of the calling goroutine and enough new ones.
func Goroutines(threads int) Team { return parallel.Goroutines(threads).Run }

// InstructionSet names the assembly in use, such as "AVX2" or "NEON". It is empty where plain Go computes.
func InstructionSet() string {
	if isa := system.ThisProcessor.ISA; isa != system.Portable {
		return strings.ToUpper(isa.String())
	}
	return ""
}

// MultiplyTransposed sets y to x·wᵀ. Both are dense, with the given number of rows.
func MultiplyTransposed(y, x []float32, rows int, w Weight, team Team) error {
	return multiply(y, x, rows, w.tensor([]int{w.Columns, w.Rows}, []int{1, w.Columns}), team)
}

// Multiply sets y to x·w.
func Multiply(y, x []float32, rows int, w Weight, team Team) error {
	return multiply(y, x, rows, w.tensor([]int{w.Rows, w.Columns}, []int{w.Columns, 1}), team)
}

func (w Weight) tensor(sizes, strides []int) kernels.Tensor {
	return kernels.Tensor{Data: w.Data, DType: w.DType, Sizes: sizes, Strides: strides}
}

func matrixOf(values []float32, rows, columns int) kernels.Tensor {
	data := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(tensor.Float32.Size()))
	return kernels.Tensor{Data: data, DType: tensor.Float32, Sizes: []int{rows, columns}, Strides: []int{columns, 1}}
}

func multiply(y, x []float32, rows int, w kernels.Tensor, team Team) error {
	if system.ErrUnknownISA != nil {
		return system.ErrUnknownISA
	}
	if !vector.Converts(w.DType) {
		return fault.NotSupported.Errorf("no kernel for %v", w.DType)
	}
	depth, width := w.Size(-2), w.Size(-1)
	if min(rows, depth, width) < 0 || len(x) != rows*depth || len(y) != rows*width || len(w.Data) != depth*width*int(w.DType.Size()) {
		return fault.InvalidArgument.Errorf("the operands do not form a product of %d×%d by %d×%d", rows, depth, depth, width)
	}
	if len(y) == 0 || depth == 0 {
		clear(y)
		return nil
	}
	kernel := product.Kernel{Choice: product.WithoutATen}
	return kernel.Run([]kernels.Tensor{matrixOf(x, rows, depth), w, matrixOf(y, rows, width)}, parallel.Team{Size: runtime.GOMAXPROCS(0), Run: team})
}
