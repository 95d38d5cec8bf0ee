package main

import (
	"fmt"
	"io"

	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"executorch_go/internal/kernels/assembly"
)

const halfBytes = 2

// conversions write a to y in another type.
func (s isa) conversions(table io.Writer) {
	begin := func(name string) { _, _ = fmt.Fprintf(table, "%s: %s,\n", name, s.begin(name, gridSignature)) }

	begin("fromFloat16")
	s.loop(nil, func(g grid) {
		x := s.vector()
		asm.VCVTPH2PS(g.at(g.a, halfBytes), x)
		asm.VMOVUPS(x, g.at(g.y, floatBytes))
	}, nil)

	begin("toFloat16")
	const toNearestEven = 0
	s.loop(nil, func(g grid) {
		asm.VCVTPS2PH(operand.U8(toNearestEven), s.load(g.at(g.a, floatBytes)), g.at(g.y, halfBytes))
	}, nil)

	begin("fromBFloat16")
	s.loop(nil, func(g grid) {
		x := s.vector()
		asm.VPMOVZXWD(g.at(g.a, halfBytes), x)
		asm.VPSLLD(operand.U8(16), x, x)
		asm.VMOVUPS(x, g.at(g.y, floatBytes))
	}, nil)

	begin("toBFloat16")
	one, underHalf, nan := s.bits(1), s.bits(0x7fff), s.bits(0x7fc0)
	s.loop(nil, func(g grid) {
		x, rounded := s.load(g.at(g.a, floatBytes)), s.vector()
		// A tie goes up only from an odd number.
		asm.VPSRLD(operand.U8(16), x, rounded)
		asm.VANDPS(one, rounded, rounded)
		asm.VPADDD(underHalf, rounded, rounded)
		asm.VPADDD(x, rounded, rounded)
		asm.VPSRLD(operand.U8(16), rounded, rounded)
		s.replaceWhereNaN(x, rounded, nan)
		s.storeLowHalves(rounded, g.at(g.y, halfBytes))
	}, nil)
}

func (s isa) replaceWhereNaN(x, target, replacement reg.VecVirtual) {
	const unordered = operand.U8(3)
	if s.lanes == 16 {
		isNaN := asm.K()
		asm.VCMPPS(unordered, x, x, isNaN)
		asm.VBLENDMPS(replacement, target, isNaN, target)
		return
	}
	asm.VCMPPS(unordered, x, x, x)
	asm.VBLENDVPS(x, replacement, target, target)
}

func (s isa) storeLowHalves(x reg.VecVirtual, to operand.Mem) {
	if s.lanes == 16 {
		asm.VPMOVDW(x, to)
		return
	}
	upper := asm.XMM()
	asm.VEXTRACTI128(operand.U8(1), x, upper)
	asm.VPACKUSDW(upper, x.AsX(), upper)
	asm.VMOVDQU(upper, to)
}

// transposeEight writes eight rows of a as eight columns of y, in the given number of square blocks.
func transposeEight() {
	const side = 8
	asm.TEXT("transposeEight", asm.NOSPLIT, "func(y, a *byte, yStride, aStride, blocks int)")
	asm.Pragma("noescape")
	y := assembly.Argument("y")
	a := assembly.Argument("a")
	yStride := assembly.Argument("yStride")
	aStride := assembly.Argument("aStride")
	blocks := assembly.Argument("blocks")

	asm.Label("block")
	source := asm.GP64()
	asm.MOVQ(a, source)
	var rows [side]reg.VecVirtual
	for row := range rows {
		rows[row] = asm.YMM()
		asm.VMOVUPS(assembly.At(source, 0), rows[row])
		asm.ADDQ(aStride, source)
	}
	// Each round interleaves pairs of rows, in units twice as long as those of the round before.
	mix := func(first, second int, low, high func(...operand.Op)) {
		lower, upper := asm.YMM(), asm.YMM()
		low(rows[second], rows[first], lower)
		high(rows[second], rows[first], upper)
		rows[first], rows[second] = lower, upper
	}
	halves := func(selector uint8) func(...operand.Op) {
		return func(operands ...operand.Op) {
			asm.VPERM2F128(operand.U8(selector), operands[0], operands[1], operands[2])
		}
	}
	for _, row := range []int{0, 2, 4, 6} {
		mix(row, row+1, asm.VUNPCKLPS, asm.VUNPCKHPS)
	}
	for _, row := range []int{0, 1, 4, 5} {
		mix(row, row+2, asm.VUNPCKLPD, asm.VUNPCKHPD)
	}
	for row := range 4 {
		mix(row, row+4, halves(0x20), halves(0x31))
	}
	for _, row := range []int{0, 2, 1, 3, 4, 6, 5, 7} {
		asm.VMOVUPS(rows[row], assembly.At(y, 0))
		asm.ADDQ(yStride, y)
	}
	asm.ADDQ(operand.U32(side*floatBytes), a)
	assembly.RepeatWhile(blocks, "block")
	end()
}
