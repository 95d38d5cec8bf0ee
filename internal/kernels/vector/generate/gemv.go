package main

import (
	"fmt"

	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	// A tile is some rows of x against this many vectors of the weight.
	tileVectors = 4
	cacheLine   = 64

	dotSignature  = "func(x, w *byte, wStride, vectors int, y *byte, yStride int, aheadA, aheadB uintptr)"
	axpySignature = "func(x, w *byte, wStride, depth int, y *byte, yStride, tiles, ahead int)"
)

// gemv writes the micro-kernels for some rows of x and a weight of one type.
type gemv struct {
	isa
	weightType floatType
	rows       int
}

func (s isa) gemvRoutines() {
	for _, weightType := range floatTypes {
		for row := range s.gemvRows {
			t := gemv{isa: s, weightType: weightType, rows: row + 1}
			s.begin(weightType.place(fmt.Sprintf("dot[%d]", row)), dotSignature)
			t.dot()
			s.begin(weightType.place(fmt.Sprintf("axpy[%d]", row)), axpySignature)
			t.axpy()
		}
	}
}

func copyOf(source reg.Register) reg.Register {
	target := asm.GP64()
	asm.MOVQ(source, target)
	return target
}

// multiply adds one step of products to the sums.
func (t gemv) multiply(sums [][]reg.VecVirtual, loadX func(row int, to reg.VecVirtual), weightAt func(v int) operand.Mem) {
	xs := make([]reg.VecVirtual, t.rows)
	for row := range xs {
		xs[row] = t.vector()
		loadX(row, xs[row])
	}
	for v := range tileVectors {
		weight := t.widen(weightAt(v), t.weightType)
		for row, x := range xs {
			asm.VFMADD231PS(weight, x, sums[row][v])
		}
	}
}

func (t gemv) dot() {
	x := argument("x")
	w := argument("w")
	stride := argument("wStride")
	depth := argument("vectors")
	a := argument("aheadA")
	b := argument("aheadB")
	lower := asm.GP64()
	asm.LEAQ(operand.Mem{Base: w, Index: stride, Scale: 2}, lower)
	weightRows := []operand.Mem{
		at(w, 0),
		at(w, 0).Idx(stride, 1),
		at(lower, 0),
		at(lower, 0).Idx(stride, 1),
	}
	sums := t.zeros(t.rows, tileVectors)

	asm.Label("step")
	asm.PREFETCHT1(at(a, 0))
	asm.PREFETCHT1(at(b, 0))
	t.multiply(sums,
		func(row int, to reg.VecVirtual) { asm.VMOVUPS(at(x, floatBytes*row*t.lanes), to) },
		func(v int) operand.Mem { return weightRows[v] })
	advance(x, floatBytes*t.rows*t.lanes)
	for _, pointer := range []reg.Register{w, lower, a, b} {
		advance(pointer, t.lanes*t.weightType.bytes)
	}
	repeatWhile(depth, "step")

	y, yStride := argument("y"), argument("yStride")
	for _, row := range sums {
		total := t.addAcross(row)
		asm.VADDPS(at(y, 0), total, total)
		asm.VMOVUPS(total, at(y, 0))
		asm.ADDQ(yStride, y)
	}
	end()
}

// addAcross gives the sum of each vector's lanes, in one register of four. It interleaves rather than
// using VHADDPS, which cannot reach the upper sixteen registers.
func (t gemv) addAcross(sums []reg.VecVirtual) reg.Register {
	spare := t.vector()
	fold := func(low, high func(...operand.Op), left, right reg.VecVirtual) {
		high(right, left, spare)
		low(right, left, left)
		asm.VADDPS(spare, left, left)
	}
	fold(asm.VUNPCKLPS, asm.VUNPCKHPS, sums[0], sums[1])
	fold(asm.VUNPCKLPS, asm.VUNPCKHPS, sums[2], sums[3])
	fold(asm.VUNPCKLPD, asm.VUNPCKHPD, sums[0], sums[2])
	total := sums[0]
	if t.lanes == 16 {
		asm.VEXTRACTF32X8(operand.U8(1), total, spare.AsY())
		asm.VADDPS(spare.AsY(), total.AsY(), total.AsY())
		asm.VEXTRACTF32X4(operand.U8(1), total.AsY(), spare.AsX())
	} else {
		asm.VEXTRACTF128(operand.U8(1), total, spare.AsX())
	}
	asm.VADDPS(spare.AsX(), total.AsX(), total.AsX())
	return total.AsX()
}

func (t gemv) axpy() {
	x := argument("x")
	w := argument("w")
	stride := argument("wStride")
	depth := argument("depth")
	y := argument("y")
	yStride := argument("yStride")
	tiles := argument("tiles")
	ahead := argument("ahead")
	vectorBytes := t.lanes * t.weightType.bytes

	asm.Label("tile")
	sums := t.zeros(t.rows, tileVectors)
	xAt, wAt, remaining := copyOf(x), copyOf(w), copyOf(depth)
	asm.Label("step")
	for offset := 0; offset < tileVectors*vectorBytes; offset += cacheLine {
		asm.PREFETCHT1(at(wAt, offset).Idx(ahead, 1))
	}
	t.multiply(sums,
		func(row int, to reg.VecVirtual) { asm.VBROADCASTSS(at(xAt, floatBytes*row), to) },
		func(v int) operand.Mem { return at(wAt, v*vectorBytes) })
	advance(xAt, floatBytes*t.rows)
	asm.ADDQ(stride, wAt)
	repeatWhile(remaining, "step")

	yAt := copyOf(y)
	for _, row := range sums {
		for v, sum := range row {
			asm.VADDPS(at(yAt, floatBytes*v*t.lanes), sum, sum)
			asm.VMOVUPS(sum, at(yAt, floatBytes*v*t.lanes))
		}
		asm.ADDQ(yStride, yAt)
	}
	advance(w, tileVectors*vectorBytes)
	advance(y, floatBytes*tileVectors*t.lanes)
	repeatWhile(tiles, "tile")
	end()
}
