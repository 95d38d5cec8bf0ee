package main

import (
	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const halfBytes = 2

// floatType is a dtype that routines read.
type floatType struct {
	name  string
	bytes int
	// lostBits is how many fewer it has than a float32.
	lostBits int
}

var (
	float32Type  = floatType{name: "Float32", bytes: floatBytes}
	bfloat16Type = floatType{name: "BFloat16", bytes: halfBytes, lostBits: 16}
	float16Type  = floatType{name: "Float16", bytes: halfBytes, lostBits: 13}
	floatTypes   = []floatType{float32Type, bfloat16Type, float16Type}
)

// place names one of the type's routines in the table.
func (t floatType) place(routine string) string { return "floats[tensor." + t.name + "]." + routine }

func (s isa) widen(from operand.Mem, t floatType) reg.VecVirtual {
	widened := s.vector()
	switch t {
	case bfloat16Type:
		asm.VPMOVZXWD(from, widened)
		asm.VPSLLD(operand.U8(16), widened, widened)
	case float16Type:
		asm.VCVTPH2PS(from, widened)
	default:
		asm.VMOVUPS(from, widened)
	}
	return widened
}

// conversions write a to y in another type, and prefetch b.
func (s isa) conversions() {
	for _, t := range floatTypes {
		s.begin(t.place("widen"), gridSignature)
		s.loop(nil, func(g grid) {
			asm.PREFETCHT0(g.at(g.b, t.bytes))
			asm.VMOVUPS(s.widen(g.at(g.a, t.bytes), t), g.at(g.y, floatBytes))
		}, nil)
	}

	s.begin(float32Type.place("narrow"), gridSignature)
	s.loop(nil, func(g grid) {
		asm.PREFETCHT0(g.at(g.b, floatBytes))
		asm.VMOVUPS(s.load(g.at(g.a, floatBytes)), g.at(g.y, floatBytes))
	}, nil)

	s.begin(float16Type.place("narrow"), gridSignature)
	const toNearestEven = 0
	s.loop(nil, func(g grid) {
		asm.PREFETCHT0(g.at(g.b, halfBytes))
		asm.VCVTPS2PH(operand.U8(toNearestEven), s.load(g.at(g.a, floatBytes)), g.at(g.y, halfBytes))
	}, nil)

	s.begin(bfloat16Type.place("narrow"), gridSignature)
	one, underHalf, nan := s.bits(1), s.bits(0x7fff), s.bits(0x7fc0)
	s.loop(nil, func(g grid) {
		asm.PREFETCHT0(g.at(g.b, halfBytes))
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

// pairRows rounds a row of a and one of b to bfloat16, and makes a word of each two.
func (s isa) pairRows() {
	s.begin("pairRows", gridSignature)
	half, upper := s.bits(0x8000), s.bits(0xffff0000)
	s.loop(nil, func(g grid) {
		low, high := s.vector(), s.vector()
		asm.VPADDD(g.at(g.a, floatBytes), half, low)
		asm.VPADDD(g.at(g.b, floatBytes), half, high)
		asm.VPSRLD(operand.U8(16), low, low)
		asm.VANDPS(upper, high, high)
		asm.VORPS(low, high, high)
		asm.VMOVUPS(high, g.at(g.y, floatBytes))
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

// transpose writes eight rows of a as eight columns of y, in the given number of square blocks.
func (s isa) transpose() {
	const side = 8
	s.begin("transpose", "func(y, a *byte, yStride, aStride, blocks int)")
	y := argument("y")
	a := argument("a")
	yStride := argument("yStride")
	aStride := argument("aStride")
	blocks := argument("blocks")

	asm.Label("block")
	source := asm.GP64()
	asm.MOVQ(a, source)
	var rows [side]reg.VecVirtual
	for row := range rows {
		rows[row] = asm.YMM()
		asm.VMOVUPS(at(source, 0), rows[row])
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
		asm.VMOVUPS(rows[row], at(y, 0))
		asm.ADDQ(yStride, y)
	}
	advance(a, side*floatBytes)
	repeatWhile(blocks, "block")
	end()
}
