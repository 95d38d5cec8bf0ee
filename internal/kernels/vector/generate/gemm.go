package main

import (
	"fmt"
	"log"
	"regexp"

	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	gemmRows      = 6
	gemmSignature = "func(y, a, b *byte, yStride, aStride, aStep, bStride, depth int, adds bool)"
)

// arithmetic is what a micro-kernel does with the words of its factors.
type arithmetic struct {
	name        string
	multiplyAdd func(s isa, a, b, sum reg.VecVirtual)
	add         func(...operand.Op)
}

var arithmetics = []arithmetic{
	{name: "Floats", add: asm.VADDPS, multiplyAdd: func(_ isa, a, b, sum reg.VecVirtual) { asm.VFMADD231PS(b, a, sum) }},
	// Unlike VPMADDUBSW on bytes, this cannot saturate.
	{name: "IntegerPairs", add: asm.VPADDD, multiplyAdd: func(s isa, a, b, sum reg.VecVirtual) {
		pairs := s.vector()
		asm.VPMADDWD(b, a, pairs)
		asm.VPADDD(pairs, sum, sum)
	}},
}

// avo and Go's assembler lack VDPBF16PS. VPDPWSSD has the same operands, and stands in for it until encodeDots.
var bfloat16Pairs = arithmetic{name: "BFloat16Pairs", add: asm.VADDPS, multiplyAdd: func(_ isa, a, b, sum reg.VecVirtual) {
	asm.VPDPWSSD(b, a, sum)
}}

// gemmRoutines writes a micro-kernel for each size of tile.
func (s isa) gemmRoutines() {
	for _, kind := range arithmetics {
		s.gemmTiles(kind)
	}
	if s.lanes == 16 {
		tables.WriteString("if system.ThisProcessor.NativeBFloat16 {\n")
		s.gemmTiles(bfloat16Pairs)
		tables.WriteString("}\n")
	}
}

func (s isa) gemmTiles(kind arithmetic) {
	for row := range gemmRows {
		for vector := range s.gemmVectors {
			s.begin(fmt.Sprintf("gemm[%s][%d][%d]", kind.name, row, vector), gemmSignature)
			s.gemm(kind, row+1, vector+1)
		}
	}
}

var standIn = regexp.MustCompile(`VPDPWSSD +Z(\d+), Z(\d+), Z(\d+)`)

// encodeDots writes each VDPBF16PS as its bytes, beside its form for GNU as: EVEX.512.F3.0F38.W0 52 /r.
func encodeDots(assembly string) string {
	return standIn.ReplaceAllStringFunc(assembly, func(line string) string {
		var b, a, sum uint32
		if _, err := fmt.Sscanf(line, "VPDPWSSD Z%d, Z%d, Z%d", &b, &a, &sum); err != nil {
			log.Fatal(err)
		}
		// The prefix holds the high bits of the registers' numbers inverted.
		inverted := func(register, bit uint32) uint32 { return ^register >> bit & 1 }
		first := inverted(sum, 3)<<7 | inverted(b, 4)<<6 | inverted(b, 3)<<5 | inverted(sum, 4)<<4 | 0b10
		second := ^a&15<<3 | 0b110
		third := 0b10<<5 | inverted(a, 4)<<3
		operands := 0b11<<6 | sum&7<<3 | b&7
		prefix := 0x62 | first<<8 | second<<16 | third<<24
		return fmt.Sprintf("LONG $0x%08x; WORD $0x%02x52 // vdpbf16ps %%zmm%d, %%zmm%d, %%zmm%d", prefix, operands, b, a, sum)
	})
}

func (s isa) gemm(kind arithmetic, rows, vectors int) {
	a := argument("a")
	b := argument("b")
	depth := argument("depth")
	aStride := argument("aStride")
	aStep := argument("aStep")
	bStride := argument("bStride")
	fourth := asm.GP64()
	asm.LEAQ(operand.Mem{Base: a, Index: aStride, Scale: 2}, fourth)
	asm.ADDQ(aStride, fourth)
	var left []operand.Mem
	for _, base := range []reg.Register{a, fourth} {
		left = append(left, at(base, 0), at(base, 0).Idx(aStride, 1), at(base, 0).Idx(aStride, 2))
	}

	sums := s.zeros(rows, vectors)
	eachSum := func(visit func(sum reg.VecVirtual, place operand.Mem)) {
		y, yStride := argument("y"), argument("yStride")
		for _, row := range sums {
			for vector, sum := range row {
				visit(sum, at(y, vector*s.lanes*floatBytes))
			}
			asm.ADDQ(yStride, y)
		}
	}
	eachSum(func(_ reg.VecVirtual, place operand.Mem) { asm.PREFETCHT0(place) })

	asm.Label("step")
	var right []reg.VecVirtual
	for vector := range vectors {
		right = append(right, s.load(at(b, vector*s.lanes*floatBytes)))
	}
	for row := range sums {
		factor := s.vector()
		asm.VBROADCASTSS(left[row], factor)
		for vector, sum := range sums[row] {
			kind.multiplyAdd(s, factor, right[vector], sum)
		}
	}
	asm.ADDQ(aStep, a)
	asm.ADDQ(aStep, fourth)
	asm.ADDQ(bStride, b)
	repeatWhile(depth, "step")

	adds := asm.Load(asm.Param("adds"), asm.GP8())
	asm.TESTB(adds, adds)
	asm.JZ(operand.LabelRef("store"))
	eachSum(func(sum reg.VecVirtual, place operand.Mem) { kind.add(place, sum, sum) })
	asm.Label("store")
	eachSum(func(sum reg.VecVirtual, place operand.Mem) { asm.VMOVUPS(sum, place) })
	end()
}
