package main

import (
	"fmt"
	"math"

	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// gridSignature is that of every routine that works through rows. Strides are in bytes.
const gridSignature = "func(y, a, b *byte, yStride, aStride, bStride, rows, columns int)"

// grid is the two loops of such a routine.
type grid struct {
	y, a, b, column reg.Register
}

func (g grid) at(base reg.Register, elementBytes int) operand.Mem {
	return operand.Mem{Base: base, Index: g.column, Scale: uint8(elementBytes)}
}

// loop calls first and last once for each row, if they are not nil, and each once for each vector in it.
func (s isa) loop(first, each, last func(grid)) {
	g := grid{y: argument("y"), a: argument("a"), b: argument("b"), column: asm.GP64()}
	yStride := argument("yStride")
	aStride := argument("aStride")
	bStride := argument("bStride")
	rows, columns := argument("rows"), argument("columns")

	asm.Label("row")
	if first != nil {
		first(g)
	}
	asm.XORQ(g.column, g.column)
	asm.Label("vector")
	each(g)
	advance(g.column, s.lanes)
	asm.CMPQ(g.column, columns)
	asm.JLT(operand.LabelRef("vector"))
	if last != nil {
		last(g)
	}
	asm.ADDQ(yStride, g.y)
	asm.ADDQ(aStride, g.a)
	asm.ADDQ(bStride, g.b)
	repeatWhile(rows, "row")
	end()
}

// Go's assembler lists operands backwards: VSUBPS(b, a, y) sets y to a - b.
var binaryOperations = []struct {
	name  string
	apply func(a, b, y operand.Op)
}{
	{"Add", func(a, b, y operand.Op) { asm.VADDPS(b, a, y) }},
	{"Subtract", func(a, b, y operand.Op) { asm.VSUBPS(b, a, y) }},
	{"SubtractFrom", func(a, b, y operand.Op) { asm.VSUBPS(a, b, y) }},
	{"Multiply", func(a, b, y operand.Op) { asm.VMULPS(b, a, y) }},
	{"Divide", func(a, b, y operand.Op) { asm.VDIVPS(b, a, y) }},
	{"DivideInto", func(a, b, y operand.Op) { asm.VDIVPS(a, b, y) }},
	{"Larger", func(a, b, y operand.Op) { asm.VMAXPS(b, a, y) }},
	{"LargerMagnitude", func(a, b, y operand.Op) {
		asm.VANDPS(bitsConstant(math.MaxInt32), a, y)
		asm.VPMAXSD(b, y, y)
	}},
	{"ScaleInteger", func(a, b, y operand.Op) {
		asm.VCVTDQ2PS(a, y)
		asm.VMULPS(b, y, y)
	}},
	{"Second", func(_, b, y operand.Op) { asm.VMOVUPS(b, y) }},
}

func (s isa) binaryOperations() {
	for _, operation := range binaryOperations {
		apply := func(g grid, b reg.VecVirtual) {
			a := s.load(g.at(g.a, floatBytes))
			operation.apply(a, b, a)
			asm.VMOVUPS(a, g.at(g.y, floatBytes))
		}
		s.begin("byElement["+operation.name+"]", gridSignature)
		s.loop(nil, func(g grid) { apply(g, s.load(g.at(g.b, floatBytes))) }, nil)

		s.begin("byRow["+operation.name+"]", gridSignature)
		b := s.vector()
		s.loop(func(g grid) { asm.VBROADCASTSS(at(g.b, 0), b) }, func(g grid) { apply(g, b) }, nil)
	}
}

func (s isa) unaryOperations() {
	for _, operation := range []struct {
		name string
		// prepare loads constants, and returns what changes a vector in place.
		prepare func() func(x reg.VecVirtual)
	}{
		{"Exp", s.exp},
		{"Sigmoid", s.sigmoid},
		{"Tanh", s.tanh},
		{"Sqrt", func() func(reg.VecVirtual) { return func(x reg.VecVirtual) { asm.VSQRTPS(x, x) } }},
	} {
		s.begin("unary["+operation.name+"]", gridSignature)
		apply := operation.prepare()
		s.loop(nil, func(g grid) {
			x := s.load(g.at(g.a, floatBytes))
			apply(x)
			asm.VMOVUPS(x, g.at(g.y, floatBytes))
		}, nil)
	}
}

// constants keeps numbers in memory, as whole vectors, since AVX2 has too few registers for them.
var constants = map[uint32]operand.Mem{}

func constant(value float64) operand.Mem { return bitsConstant(math.Float32bits(float32(value))) }

func bitsConstant(pattern uint32) operand.Mem {
	if _, known := constants[pattern]; !known {
		constants[pattern] = asm.GLOBL(fmt.Sprintf("number%08x", pattern), asm.RODATA|asm.NOPTR)
		for lane := range 16 {
			asm.DATA(lane*floatBytes, operand.U32(pattern))
		}
	}
	return constants[pattern]
}

// splitExp prepares to write x, clamped, as n·ln 2 + r. It gives 2ⁿ⁻¹, and leaves eʳ - 1 in x.
// Halving the power lets n reach 128, and makes the result 0 at n = -126, so that no subnormal number slows later work.
func (s isa) splitExp(lowest, highest float64) func(x reg.VecVirtual) reg.VecVirtual {
	// The first part of ln 2 is short enough for its product with n to be exact.
	const shortLn2 = 355.0 / 512
	// Adding this rounds to a whole number, and leaves the exponent of 2ⁿ⁻¹ in the lowest bits.
	const rounder = 3<<22 + 126
	const degree = 7
	low, high := s.number(lowest), s.number(highest)
	return func(x reg.VecVirtual) reg.VecVirtual {
		// In this order a NaN passes through.
		asm.VMAXPS(x, low, x)
		asm.VMINPS(x, high, x)
		power, n := s.load(constant(rounder)), s.vector()
		asm.VFMADD231PS(constant(math.Log2E), x, power)
		asm.VSUBPS(constant(rounder), power, n)
		asm.VPSLLD(operand.U8(23), power, power)
		asm.VFNMADD231PS(constant(shortLn2), n, x)
		asm.VFNMADD231PS(constant(math.Ln2-shortLn2), n, x)

		// Taylor's series, by Horner's rule. The factorial of k is Γ(k + 1).
		series := s.load(constant(1 / math.Gamma(degree+1)))
		for k := degree - 1.0; k >= 1; k-- {
			asm.VFMADD213PS(constant(1/math.Gamma(k+1)), x, series)
		}
		asm.VMULPS(series, x, x)
		return power
	}
}

func (s isa) exp() func(x reg.VecVirtual) {
	split := s.splitExp(-87.3, 89)
	return func(x reg.VecVirtual) {
		halfPower := split(x)
		asm.VFMADD213PS(halfPower, halfPower, x)
		asm.VADDPS(x, x, x)
	}
}

func (s isa) sigmoid() func(x reg.VecVirtual) {
	exp, one := s.exp(), s.number(1)
	return func(x reg.VecVirtual) {
		asm.VMULPS(constant(-1), x, x)
		exp(x)
		asm.VADDPS(one, x, x)
		asm.VDIVPS(x, one, x)
	}
}

// tanh is m / (m + 2) for m = e²ˣ - 1, which keeps its precision near 0.
func (s isa) tanh() func(x reg.VecVirtual) {
	split := s.splitExp(-40, 40)
	return func(x reg.VecVirtual) {
		asm.VADDPS(x, x, x)
		power, other := split(x), s.vector()
		asm.VADDPS(power, power, power)
		asm.VSUBPS(constant(1), power, other)
		asm.VFMADD213PS(other, power, x)
		asm.VADDPS(constant(2), x, other)
		asm.VDIVPS(other, x, x)
	}
}

// reductions combine each row of a with the number in y.
func (s isa) reductions() {
	for _, reduction := range []struct {
		name    string
		start   float64
		combine func(...operand.Op)
	}{{"sum", 0, asm.VADDPS}, {"largest", math.Inf(-1), asm.VMAXPS}} {
		s.begin(reduction.name, gridSignature)
		start, total := s.number(reduction.start), s.vector()
		s.loop(
			func(grid) { asm.VMOVUPS(start, total) },
			func(g grid) { reduction.combine(g.at(g.a, floatBytes), total, total) },
			func(g grid) { s.foldInto(at(g.y, 0), total, reduction.combine) })
	}
}

// foldInto combines the lanes of a vector, which it spoils, with a number in memory.
func (s isa) foldInto(number operand.Mem, total reg.VecVirtual, combine func(...operand.Op)) {
	spare := s.vector()
	if s.lanes == 16 {
		asm.VEXTRACTF32X8(operand.U8(1), total, spare.AsY())
		combine(spare.AsY(), total.AsY(), total.AsY())
	}
	fold := func() { combine(spare.AsX(), total.AsX(), total.AsX()) }
	asm.VEXTRACTF128(operand.U8(1), total.AsY(), spare.AsX())
	fold()
	asm.VMOVHLPS(total.AsX(), total.AsX(), spare.AsX())
	fold()
	asm.VMOVSHDUP(total.AsX(), spare.AsX())
	fold()
	asm.VMOVSS(number, spare.AsX())
	fold()
	asm.VMOVSS(total.AsX(), number)
}
