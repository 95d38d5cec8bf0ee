package main

import (
	"fmt"
	"io"
	"strings"

	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"executorch_go/internal/kernels/assembly"
)

const (
	tileRows      = 6
	tileSignature = "func(y, a, b *byte, yStride, aStride, aStep, bStride, depth int, adds bool)"
)

// tiles writes a routine for each size of a product's tile.
func (s isa) tiles(table io.Writer) {
	var entries string
	for rows := 1; rows <= tileRows; rows++ {
		var names []string
		for vectors := 1; vectors <= s.tileVectors; vectors++ {
			names = append(names, s.begin(fmt.Sprintf("tile%dx%d", rows, vectors), tileSignature))
			s.tile(rows, vectors)
		}
		entries += "{" + strings.Join(names, ", ") + "},\n"
	}
	_, _ = fmt.Fprintf(table, "tiles: [][]tileRoutine{\n%s},\n", entries)
}

// tile sets y to a·b, or adds that to it. Along a row of a, elements are aStep bytes apart.
func (s isa) tile(rows, vectors int) {
	a := assembly.Argument("a")
	b := assembly.Argument("b")
	depth := assembly.Argument("depth")
	aStride := assembly.Argument("aStride")
	aStep := assembly.Argument("aStep")
	bStride := assembly.Argument("bStride")
	fourth := asm.GP64()
	asm.LEAQ(operand.Mem{Base: a, Index: aStride, Scale: 2}, fourth)
	asm.ADDQ(aStride, fourth)
	var left []operand.Mem
	for _, base := range []reg.Register{a, fourth} {
		left = append(left, assembly.At(base, 0), assembly.At(base, 0).Idx(aStride, 1), assembly.At(base, 0).Idx(aStride, 2))
	}

	sums := make([][]reg.VecVirtual, rows)
	for row := range sums {
		for range vectors {
			sum := s.vector()
			asm.VXORPS(sum, sum, sum)
			sums[row] = append(sums[row], sum)
		}
	}
	eachSum := func(visit func(sum reg.VecVirtual, place operand.Mem)) {
		y, yStride := assembly.Argument("y"), assembly.Argument("yStride")
		for _, row := range sums {
			for vector, sum := range row {
				visit(sum, assembly.At(y, vector*s.lanes*floatBytes))
			}
			asm.ADDQ(yStride, y)
		}
	}
	eachSum(func(_ reg.VecVirtual, place operand.Mem) { asm.PREFETCHT0(place) })

	asm.Label("step")
	var right []reg.VecVirtual
	for vector := range vectors {
		right = append(right, s.load(assembly.At(b, vector*s.lanes*floatBytes)))
	}
	for row := range sums {
		factor := s.vector()
		asm.VBROADCASTSS(left[row], factor)
		for vector, sum := range sums[row] {
			asm.VFMADD231PS(right[vector], factor, sum)
		}
	}
	asm.ADDQ(aStep, a)
	asm.ADDQ(aStep, fourth)
	asm.ADDQ(bStride, b)
	assembly.RepeatWhile(depth, "step")

	adds := asm.Load(asm.Param("adds"), asm.GP8())
	asm.TESTB(adds, adds)
	asm.JZ(operand.LabelRef("store"))
	eachSum(func(sum reg.VecVirtual, place operand.Mem) { asm.VADDPS(place, sum, sum) })
	asm.Label("store")
	eachSum(func(sum reg.VecVirtual, place operand.Mem) { asm.VMOVUPS(sum, place) })
	end()
}
