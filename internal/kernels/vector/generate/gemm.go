package main

import (
	"fmt"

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

// gemmRoutines writes a micro-kernel for each size of tile.
func (s isa) gemmRoutines() {
	for _, kind := range arithmetics {
		for row := range gemmRows {
			for vector := range s.gemmVectors {
				s.begin(fmt.Sprintf("gemm[%s][%d][%d]", kind.name, row, vector), gemmSignature)
				s.gemm(kind, row+1, vector+1)
			}
		}
	}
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
