package main

import (
	"fmt"
	"math/bits"
	"strings"
)

const neonLanes, neonBytes = 4, 16

// neon is Arm's Advanced SIMD. A vector is some registers, or one that stands for each of them.
type neon struct {
	*neonAssembler
	registers int
}

type neonVector []*register

func partOf(v vector, number int) *register {
	parts := v.(neonVector)
	return parts[number%len(parts)]
}

func writeNEON() {
	var table strings.Builder
	assembler := &neonAssembler{}
	base := writer{machine: neon{neonAssembler: assembler, registers: 1}, isa: "NEON", table: &table, gemmVectors: 4, gemvRows: 5}
	dot, matrix := base, base
	dot.isa, matrix.isa = "DotProd", "I8MM"
	base.writeTable(base.twins(), base.commonRoutines)
	dot.writeTable("tables[system.NEON]()", func() { dot.int8Tiles(integerQuads, dot.gemm) })
	matrix.writeTable("tables[system.DotProd]()", func() {
		matrix.interleave()
		matrix.int8Tiles(integerOctets, matrix.matrixTile)
	})
	assembler.write("routines_arm64")
	writeGo("tables_arm64.go", tablesHead+table.String()+"}\n")
}

func (n neon) lanes() int { return neonLanes * n.registers }

// wide has a cache line in a vector, whose registers also hide each other's latency.
func (n neon) wide() machine { return neon{neonAssembler: n.neonAssembler, registers: 4} }

func (n neon) newCounter() general {
	counter := newGeneral()
	n.emit("mov x%v, #0", counter)
	return counter
}

func (n neon) copyOf(source general) general {
	target := newGeneral()
	n.emit("mov x%v, x%v", target, source)
	return target
}

func (n neon) advance(pointer general, bytes int)     { n.emit("add x%[1]v, x%[1]v, #%d", pointer, bytes) }
func (n neon) addTo(total, term general)              { n.emit("add x%[1]v, x%[1]v, x%v", total, term) }
func (n neon) addArgument(total general, name string) { n.addTo(total, n.argument(name)) }
func (n neon) multiplyBy(product, factor general)     { n.emit("mul x%[1]v, x%[1]v, x%v", product, factor) }
func (n neon) halve(number general)                   { n.emit("lsr x%[1]v, x%[1]v, #1", number) }
func (n neon) jump(label string)                      { n.branch(label, "JMP") }
func (n neon) jumpIfZero(count general, label string) { n.branch(label, "CBZ R%v,", count) }

func (n neon) jumpIfLess(a, b general, label string) {
	n.emit("cmp x%v, x%v", a, b)
	n.branch(label, "BLT")
}

func (n neon) countDown(count general, label string, ifZero bool) {
	n.emit("subs x%[1]v, x%[1]v, #1", count)
	if ifZero {
		n.branch(label, "BEQ")
	} else {
		n.branch(label, "BNE")
	}
}

// unindexed gives the same place with only an offset.
func (n neon) unindexed(a address) address {
	if a.index == nil {
		return a
	}
	sum := newGeneral()
	n.emit("add x%v, x%v, x%v, lsl #%d", sum, a.base, a.index, bits.TrailingZeros(uint(a.scale)))
	return at(sum, a.offset)
}

// access emits an instruction whose last operand is an address.
func (n neon) access(start string, first any, a address) {
	if a.index != nil && a.scale == 1 && a.offset == 0 {
		n.emit(start+", [x%v, x%v]", first, a.base, a.index)
		return
	}
	a = n.unindexed(a)
	n.emit(start+", [x%v, #%d]", first, a.base, a.offset)
}

func (n neon) prefetch(a address, isFirst bool) {
	level := 2
	if isFirst {
		level = 1
	}
	n.access("prfm pldl%dkeep", level, a)
}

// move loads or stores whole registers that follow each other in memory. kind is "ld" or "st".
func (n neon) move(kind string, a address, v neonVector) {
	if len(v) == 1 {
		n.access(kind+"r q%v", v[0], a)
		return
	}
	a = n.unindexed(a)
	for number := 0; number < len(v); number += 2 {
		n.emit(kind+"p q%v, q%v, [x%v, #%d]", v[number], v[number+1], a.base, a.offset+number*neonBytes)
	}
}

func (n neon) loadWhole(a address, count int) neonVector {
	loaded := make(neonVector, count)
	for number := range loaded {
		loaded[number] = newVector()
	}
	n.move("ld", a, loaded)
	return loaded
}

// loadPart takes "h", "s" or "d" for the size.
func (n neon) loadPart(a address, size string) neonVector {
	loaded := newVector()
	n.access("ldr "+size+"%v", loaded, a)
	return neonVector{loaded}
}

// each emits an instruction for each register of a new vector, which is its first operand.
func (n neon) each(format string, operands ...vector) neonVector {
	count := 1
	for _, operand := range operands {
		count = max(count, len(operand.(neonVector)))
	}
	result := make(neonVector, count)
	for number := range result {
		result[number] = newVector()
	}
	n.onto(result, format, operands...)
	return result
}

func (n neon) onto(target vector, format string, operands ...vector) {
	for number, part := range target.(neonVector) {
		registers := []any{part}
		for _, operand := range operands {
			registers = append(registers, partOf(operand, number))
		}
		n.emit(format, registers...)
	}
}

// lengthen doubles the size of each element, and so the registers. The formats take a lower and an upper half.
func (n neon) lengthen(v neonVector, lower, upper string) (longer neonVector) {
	for _, part := range v {
		longer = append(longer, n.each(lower, neonVector{part})[0], n.each(upper, neonVector{part})[0])
	}
	return longer
}

var widenings = map[floatType][2]string{
	bfloat16Type: {"shll v%v.4s, v%v.4h, #16", "shll2 v%v.4s, v%v.8h, #16"},
	float16Type:  {"fcvtl v%v.4s, v%v.4h", "fcvtl2 v%v.4s, v%v.8h"},
}

func (n neon) load(a address, t floatType) vector {
	switch {
	case t == float32Type:
		return n.loadWhole(a, n.registers)
	case n.registers == 1:
		return n.each(widenings[t][0], n.loadPart(a, "d"))
	default:
		return n.lengthen(n.loadWhole(a, n.registers/2), widenings[t][0], widenings[t][1])
	}
}

func (n neon) broadcast(a address, t floatType) vector {
	if a = n.unindexed(a); a.offset != 0 {
		sum := newGeneral()
		n.emit("add x%v, x%v, #%d", sum, a.base, a.offset)
		a = at(sum, 0)
	}
	loaded := neonVector{newVector()}
	if t == float32Type {
		n.emit("ld1r {v%v.4s}, [x%v]", loaded[0], a.base)
		return loaded
	}
	n.emit("ld1r {v%v.4h}, [x%v]", loaded[0], a.base)
	return n.each(widenings[t][0], loaded)
}

func (n neon) loadRow(a address, count int) (row []vector) {
	for number := 0; number < count; number += 2 {
		for _, part := range n.loadWhole(a.plus(number*neonBytes), min(2, count-number)) {
			row = append(row, neonVector{part})
		}
	}
	return row
}

// loadBytes is only for the wide machine.
func (n neon) loadBytes(a address) vector {
	halves := n.lengthen(n.loadWhole(a, 1), "sxtl v%v.8h, v%v.8b", "sxtl2 v%v.8h, v%v.16b")
	return n.lengthen(halves, "sxtl v%v.4s, v%v.4h", "sxtl2 v%v.4s, v%v.8h")
}

func (n neon) loadFactor(a address) vector { return n.loadPart(a, "s") }

func (n neon) store(a address, v vector) {
	parts := make(neonVector, n.registers)
	for number := range parts {
		parts[number] = partOf(v, number)
	}
	n.move("st", a, parts)
}

// storeFloat16 and storeLowHalves are only for the wide machine.
func (n neon) storeFloat16(a address, v vector) {
	lower, upper := alternate(v)
	halves := n.each("fcvtn v%v.4h, v%v.4s", lower)
	n.onto(halves, "fcvtn2 v%v.8h, v%v.4s", upper)
	n.move("st", a, halves)
}

func (n neon) storeLowHalves(a address, v vector) {
	lower, upper := alternate(v)
	n.move("st", a, n.each("uzp1 v%v.8h, v%v.8h, v%v.8h", lower, upper))
}

func alternate(v vector) (even, odd neonVector) {
	return neonVector{partOf(v, 0), partOf(v, 2)}, neonVector{partOf(v, 1), partOf(v, 3)}
}

func (n neon) filled(pattern uint32) vector { return n.constant(pattern) }

func (n neon) zero() vector {
	cleared := make(neonVector, n.registers)
	for number := range cleared {
		cleared[number] = newVector()
	}
	n.onto(cleared, "movi v%v.2d, #0")
	return cleared
}

func (n neon) copy(v vector) vector {
	var copied neonVector
	for number := range n.registers {
		copied = append(copied, n.each("mov v%v.16b, v%v.16b", neonVector{partOf(v, number)})...)
	}
	return copied
}

func onWords(mnemonic string) string { return mnemonic + " v%v.4s, v%v.4s, v%v.4s" }
func onBits(mnemonic string) string  { return mnemonic + " v%v.16b, v%v.16b, v%v.16b" }

var neonOperations = map[operation]string{
	add:           onWords("fadd"),
	subtract:      onWords("fsub"),
	multiply:      onWords("fmul"),
	divide:        onWords("fdiv"),
	largerOrNaN:   onWords("fmax"),
	smallerOrNaN:  onWords("fmin"),
	and:           onBits("and"),
	or:            onBits("orr"),
	addIntegers:   onWords("add"),
	largerInteger: onWords("smax"),
}

var (
	neonFunctions = map[function]string{squareRoot: "fsqrt", toFloat: "scvtf", toNearestInteger: "fcvtns"}
	neonShifts    = map[shift]string{left: "shl", right: "ushr", rightSigned: "sshr"}
)

func (n neon) apply(o operation, a, b vector) vector {
	if o != larger {
		return n.each(neonOperations[o], a, b)
	}
	chosen := n.each(onWords("fcmgt"), a, b)
	n.onto(chosen, onBits("bsl"), a, b)
	return chosen
}

func (n neon) accumulate(o operation, total, b vector) { n.onto(total, neonOperations[o], total, b) }
func (n neon) call(f function, v vector) vector        { return n.each(neonFunctions[f]+" v%v.4s, v%v.4s", v) }
func (n neon) addProduct(sum, a, b vector)             { n.onto(sum, onWords("fmla"), a, b) }
func (n neon) addProductWith(sum, a vector, b address) { n.addProduct(sum, a, n.load(b, float32Type)) }
func (n neon) subtractProduct(sum, a, b vector)        { n.onto(sum, onWords("fmls"), a, b) }

func (n neon) shift(direction shift, v vector, bits int) vector {
	return n.each(fmt.Sprintf("%s v%%v.4s, v%%v.4s, #%d", neonShifts[direction], bits), v)
}

func (n neon) multiplyAdd(a, b, c vector) vector {
	sum := n.copy(c)
	n.addProduct(sum, a, b)
	return sum
}

func (n neon) replaceWhereNaN(x, v, replacement vector) vector {
	n.onto(v, onBits("bif"), replacement, n.each(onWords("fcmeq"), x, x))
	return v
}

func (n neon) addWords(kind string, sum, words, factor vector) {
	if kind == integerQuads {
		n.onto(sum, "sdot v%v.4s, v%v.16b, v%v.4b[0]", words, factor)
	} else {
		n.onto(sum, "fmla v%v.4s, v%v.4s, v%v.s[0]", words, factor)
	}
}
