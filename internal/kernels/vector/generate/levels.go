package main

import (
	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// rowsFrom gives the places of a grid's column in some rows, which start at a pointer and lie stride bytes apart.
func (g grid) rowsFrom(start, stride reg.Register, count int, visit func(row int, place operand.Mem)) {
	pointer := asm.GP64()
	asm.LEAQ(g.at(start, floatBytes), pointer)
	for row := range count {
		visit(row, at(pointer, 0))
		asm.ADDQ(stride, pointer)
	}
}

// rotate applies Hadamard's transform to eight rows of y, which lie bStride apart.
func (s isa) rotate() {
	const side = 8
	s.begin("rotate", gridSignature)
	step := argument("bStride")
	s.loop(nil, func(g grid) {
		var rows [side]reg.VecVirtual
		g.rowsFrom(g.y, step, side, func(row int, place operand.Mem) { rows[row] = s.load(place) })
		for distance := 1; distance < side; distance *= 2 {
			for row := range side {
				if row&distance == 0 {
					difference := s.vector()
					asm.VSUBPS(rows[row+distance], rows[row], difference)
					asm.VADDPS(rows[row+distance], rows[row], rows[row])
					rows[row+distance] = difference
				}
			}
		}
		g.rowsFrom(g.y, step, side, func(row int, place operand.Mem) { asm.VMOVUPS(rows[row], place) })
	}, nil)
}

// levelRoutines round some rows of a, times b, and pack them into one row of words. Each row of y takes aStride of a.
func (s isa) levelRoutines() {
	for position, name := range []string{"InPairs", "InQuads"} {
		s.begin("toLevels["+name+"]", gridSignature)
		count := 2 << position
		bits := 32 / count
		step := argument("aStride")
		asm.SHRQ(operand.U8(position+1), step)
		s.loop(nil, func(g grid) {
			factor, word := s.load(g.at(g.b, floatBytes)), s.vector()
			g.rowsFrom(g.a, step, count, func(row int, place operand.Mem) {
				level := s.vector()
				asm.VMULPS(place, factor, level)
				asm.VCVTPS2DQ(level, level)
				if row == 0 {
					asm.VANDPS(bitsConstant(1<<bits-1), level, word)
					return
				}
				asm.VANDPS(bitsConstant(1<<bits-1), level, level)
				asm.VPSLLD(operand.U8(row*bits), level, level)
				asm.VORPS(level, word, word)
			})
			asm.VMOVUPS(word, g.at(g.y, floatBytes))
		}, nil)
	}
}
