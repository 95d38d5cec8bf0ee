package main

import (
	"math"

	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// argument loads a parameter of the routine into a register.
func argument(name string) reg.Register { return asm.Load(asm.Param(name), asm.GP64()) }

// at is the memory some bytes past an address.
func at(base reg.Register, offset int) operand.Mem { return operand.Mem{Base: base, Disp: offset} }

func advance(pointer reg.Register, bytes int) { asm.ADDQ(operand.U32(bytes), pointer) }

// repeatWhile counts down, and jumps to the label unless that leaves zero.
func repeatWhile(counter reg.Register, label string) {
	asm.DECQ(counter)
	asm.JNZ(operand.LabelRef(label))
}

func end() {
	asm.VZEROUPPER()
	asm.RET()
}

func (s isa) load(from operand.Op) reg.VecVirtual {
	loaded := s.vector()
	asm.VMOVUPS(from, loaded)
	return loaded
}

// bits fills a vector with one pattern.
func (s isa) bits(pattern uint32) reg.VecVirtual {
	general, filled := asm.GP32(), s.vector()
	asm.MOVL(operand.U32(pattern), general)
	asm.VMOVD(general, filled.AsX())
	asm.VBROADCASTSS(filled.AsX(), filled)
	return filled
}

func (s isa) number(value float64) reg.VecVirtual { return s.bits(math.Float32bits(float32(value))) }

// zeros makes rows of cleared vectors.
func (s isa) zeros(rows, vectors int) [][]reg.VecVirtual {
	sums := make([][]reg.VecVirtual, rows)
	for row := range sums {
		for range vectors {
			sum := s.vector()
			asm.VXORPS(sum, sum, sum)
			sums[row] = append(sums[row], sum)
		}
	}
	return sums
}
