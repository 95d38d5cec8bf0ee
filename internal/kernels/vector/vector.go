// Package vector is arithmetic on rows of float32 numbers, from which the kernels are built. Each routine is plain Go
// in twins.go, and package generate writes the assembly that takes its place on a processor.
//
// Rows live in a Space, and are padded to whole vectors. An operation may write anything into the padding, and no
// result depends on what that holds. Nor does one depend on the rows around it, so work can be split in any way.
package vector

import (
	"math"
	"unsafe"

	"executorch_go/internal/system/generic"
)

// Lanes is the length that rows are padded to a multiple of.
const Lanes = 16

const floatBytes = 4

// Padded rounds a number of columns up to whole vectors.
func Padded(columns int) int { return generic.RoundUp(columns, Lanes) }

// Rows is a matrix whose rows start Stride numbers apart. With a Stride of 0, one row stands for all.
type Rows struct {
	Data   []float32
	Stride int
}

// From is the part that starts at an element.
func (r Rows) From(row, column int) Rows {
	return Rows{Data: r.Data[row*r.Stride+column:], Stride: r.Stride}
}

// Repeated is the first row, any number of times.
func (r Rows) Repeated() Rows { return Rows{Data: r.Data} }

// At is one element.
func (r Rows) At(row, column int) *float32 { return &r.Data[row*r.Stride+column] }

// start panics unless the matrix has that many rows and columns, since assembly checks nothing.
func (r Rows) start(rows, columns int) *byte {
	_ = r.Data[(rows-1)*r.Stride+columns-1]
	return (*byte)(unsafe.Pointer(&r.Data[0]))
}

// Extent is how much of each operand an operation covers.
type Extent struct{ Rows, Columns int }

func (e Extent) isEmpty() bool { return e.Rows <= 0 || e.Columns <= 0 }

func (do routine) over(y, a, b Rows, e Extent, bColumns int) {
	if e.isEmpty() {
		return
	}
	columns := Padded(e.Columns)
	do(y.start(e.Rows, columns), a.start(e.Rows, columns), b.start(e.Rows, bColumns),
		y.Stride*floatBytes, a.Stride*floatBytes, b.Stride*floatBytes, e.Rows, columns)
}

// Binary is an operation on a and b.
type Binary int

// The binary operations.
const (
	Add Binary = iota
	Subtract
	// SubtractFrom is b - a.
	SubtractFrom
	Multiply
	Divide
	// DivideInto is b / a.
	DivideInto
	// Larger is b if either is NaN.
	Larger
	// Second is b.
	Second
	binaryCount
)

// ByElement sets y to the operation on equal places of a and b.
func (op Binary) ByElement(y, a, b Rows, e Extent) {
	active.byElement[op].over(y, a, b, e, Padded(e.Columns))
}

// ByRow is ByElement with the first number in each row of b for all of that row.
func (op Binary) ByRow(y, a, b Rows, e Extent) { active.byRow[op].over(y, a, b, e, 1) }

// Unary is a function of one number.
type Unary int

// The functions. Each is right to a few units in the last place, except that Exp may give 0 for anything under 2e-38.
const (
	Exp Unary = iota
	Sigmoid
	Tanh
	Sqrt
	unaryCount
)

// Apply sets y to the function of a.
func (op Unary) Apply(y, a Rows, e Extent) { active.unary[op].over(y, a, a, e, 1) }

// summedAtOnce keeps the rounding error of a long row small.
const summedAtOnce = 1024

// Sum sets the first number in each row of y to the sum of that row of a.
func Sum(y, a Rows, e Extent) {
	active.sum.reduce(y, a, e, 0, binaryTwins[Add])
}

// Largest is Sum for the largest number. It may pass over a NaN.
func Largest(y, a Rows, e Extent) {
	active.largest.reduce(y, a, e, float32(math.Inf(-1)), func(a, b float32) float32 { return max(a, b) })
}

func (do routine) reduce(y, a Rows, e Extent, start float32, combine func(a, b float32) float32) {
	whole := e.Columns / Lanes * Lanes
	for row := range e.Rows {
		total := start
		for _, number := range a.From(row, 0).Data[whole:e.Columns] {
			total = combine(total, number)
		}
		*y.At(row, 0) = total
	}
	for first := 0; first < whole && e.Rows > 0; first += summedAtOnce {
		columns := min(summedAtOnce, whole-first)
		part := a.From(0, first).start(e.Rows, columns)
		do(y.start(e.Rows, 1), part, part, y.Stride*floatBytes, a.Stride*floatBytes, 0, e.Rows, columns)
	}
}
