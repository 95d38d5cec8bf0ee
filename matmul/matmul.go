// Package matmul multiplies a few rows by a large weight, which it reads in place. Sums are float32,
// and are taken in an order that depends on the shapes and the processor, never on the threads.
package matmul

import (
	"executorch_go/fault"
	"executorch_go/tensor"
)

// Weight is a dense row-major matrix of float32, float16 or bfloat16, at any address.
type Weight struct {
	Data          []byte
	DType         tensor.DType
	Rows, Columns int
}

// tileKernel is one assembly routine. See internal/generate for a and b. Strides are in bytes.
type tileKernel func(x *float32, w *byte, wStride, depth int, y *float32, yStride int, a, b uintptr)

type instructionSet struct {
	name  string
	lanes int
	// dot and sweep hold a kernel for each number of rows, from 1.
	dot, sweep map[tensor.DType][]tileKernel
}

var active = func() *instructionSet {
	if sets := supported(); len(sets) > 0 {
		return sets[0]
	}
	return nil
}()

// InstructionSet names the kernels in use. It is empty if this processor has none.
func InstructionSet() string {
	if active == nil {
		return ""
	}
	return active.name
}

// MultiplyTransposed sets y to x·wᵀ. Both are dense, with the given number of rows.
func MultiplyTransposed(y, x []float32, rows int, w Weight, team Team) error {
	return multiply(active, y, x, rows, w, true, team)
}

// Multiply sets y to x·w.
func Multiply(y, x []float32, rows int, w Weight, team Team) error {
	return multiply(active, y, x, rows, w, false, team)
}

// product is y = x·w, where x has rows × depth elements and y has rows × width.
type product struct {
	y, x               []float32
	w                  Weight
	rows, depth, width int
	lanes              int
	team               Team
	kernels            []tileKernel
}

func multiply(set *instructionSet, y, x []float32, rows int, w Weight, transposed bool, team Team) error {
	if set == nil || set.dot[w.DType] == nil {
		return fault.NotSupported.Errorf("no kernel for %v on this processor", w.DType)
	}
	p := product{y: y, x: x, w: w, rows: rows, depth: w.Rows, width: w.Columns, lanes: set.lanes, team: team}
	if transposed {
		p.depth, p.width = p.width, p.depth
	}
	if min(rows, w.Rows, w.Columns) < 0 || len(x) != rows*p.depth || len(y) != rows*p.width || len(w.Data) != w.Rows*w.stride() {
		return fault.InvalidArgument.Errorf("the operands do not form a product of %d×%d by %d×%d", rows, p.depth, p.depth, p.width)
	}
	if clear(y); len(y) == 0 || p.depth == 0 {
		return nil
	}
	if transposed {
		p.kernels = set.dot[w.DType]
		return p.dots()
	}
	p.kernels = set.sweep[w.DType]
	return p.sweeps()
}
