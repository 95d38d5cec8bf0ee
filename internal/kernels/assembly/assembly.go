// Package assembly has what the programs that generate assembly with avo share.
package assembly

import (
	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Argument loads a parameter of the function into a register.
func Argument(name string) reg.Register { return asm.Load(asm.Param(name), asm.GP64()) }

// At is the memory some bytes past an address.
func At(base reg.Register, offset int) operand.Mem { return operand.Mem{Base: base, Disp: offset} }

// RepeatWhile counts down, and jumps to the label unless that leaves zero.
func RepeatWhile(counter reg.Register, label string) {
	asm.DECQ(counter)
	asm.JNZ(operand.LabelRef(label))
}
