package main

import (
	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func (x *x86) foldInto(a address, v vector, o operation) {
	total, spare, combine := v.(reg.VecVirtual), x.newVector(), x86Operations[o]
	if x.is512() {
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
	asm.VMOVSS(memory(a), spare.AsX())
	fold()
	asm.VMOVSS(total.AsX(), memory(a))
}

// addAcross interleaves rather than using VHADDPS, which cannot reach the upper sixteen registers.
func (x *x86) addAcross(a address, sums []vector) {
	spare := x.newVector()
	fold := func(low, high func(...operand.Op), left, right vector) {
		high(op(right), op(left), spare)
		low(op(right), op(left), op(left))
		asm.VADDPS(spare, op(left), op(left))
	}
	fold(asm.VUNPCKLPS, asm.VUNPCKHPS, sums[0], sums[1])
	fold(asm.VUNPCKLPS, asm.VUNPCKHPS, sums[2], sums[3])
	fold(asm.VUNPCKLPD, asm.VUNPCKHPD, sums[0], sums[2])
	total := sums[0].(reg.VecVirtual)
	if x.is512() {
		asm.VEXTRACTF32X8(operand.U8(1), total, spare.AsY())
		asm.VADDPS(spare.AsY(), total.AsY(), total.AsY())
		asm.VEXTRACTF32X4(operand.U8(1), total.AsY(), spare.AsX())
	} else {
		asm.VEXTRACTF128(operand.U8(1), total, spare.AsX())
	}
	asm.VADDPS(spare.AsX(), total.AsX(), total.AsX())
	asm.VADDPS(memory(a), total.AsX(), total.AsX())
	asm.VMOVUPS(total.AsX(), memory(a))
}

func (x *x86) transposeBlock(to, from, toStride, fromStride general) {
	var rows [transposedSide]reg.VecVirtual
	for row := range rows {
		rows[row] = asm.YMM()
		asm.VMOVUPS(memory(at(from, 0)), rows[row])
		x.addTo(from, fromStride)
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
		x.store(at(to, 0), rows[row])
		x.addTo(to, toStride)
	}
}

// nibbleTable looks each nibble up in a vector of the group's 16 possible elements. Tables has that vector for
// every 16-bit scale, and for a float32 scale of 1.
func (x *x86) nibbleTable(scaleType floatType) groupStarter {
	const tableShift = 6
	tables := x.argument("tables")
	return func(scale, _ address) blockDecoder {
		var table vector
		if scaleType.bytes == floatBytes {
			table = x.apply(multiply, x.broadcast(scale, scaleType), memory(at(tables, 0)))
		} else {
			offset := asm.GP64()
			asm.MOVWQZX(memory(scale), offset)
			asm.SHLQ(operand.U8(tableShift), offset)
			table = x.load(at(tables, 0).indexed(offset, 1), float32Type)
		}
		return func(levels address, use func(int, vector)) {
			nibbles := x.result(asm.VPMOVZXBD, memory(levels))
			use(0, x.result(asm.VPERMPS, op(table), nibbles))
			use(1, x.result(asm.VPERMPS, op(table), op(x.shift(right, nibbles, 4))))
		}
	}
}
