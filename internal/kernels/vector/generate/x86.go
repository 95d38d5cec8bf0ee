package main

import (
	"fmt"
	"os"
	"strings"

	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// x86 is AVX2 or AVX-512, through avo. Go's assembler lists operands backwards: VSUBPS(b, a, y) sets y to a - b.
type x86 struct {
	width     int
	newVector func() reg.VecVirtual
}

func writeX86() {
	asm.ConstraintExpr("amd64")
	var table strings.Builder
	avx2 := writer{machine: &x86{width: 8, newVector: asm.YMM}, isa: "AVX2", table: &table, gemmVectors: 2, gemvRows: 3}
	avx512 := writer{machine: &x86{width: 16, newVector: asm.ZMM}, isa: "AVX512", table: &table, gemmVectors: 4, gemvRows: 6}
	avx2.writeTable(avx2.twins(), func() {
		avx2.commonRoutines()
		avx2.int8Tiles(integerPairs, avx2.gemm)
	})
	avx512.writeTable(avx512.twins(), func() {
		avx512.commonRoutines()
		avx512.int8Tiles(integerPairs, avx512.gemm)
		table.WriteString("if system.ThisProcessor.NativeBFloat16 {\n")
		avx512.gemmTiles(bfloat16Pairs, avx512.gemm)
		table.WriteString("}\nif system.ThisProcessor.HasVNNI {\n")
		avx512.toLevels("InOffsetQuads", 4, 128)
		avx512.int8Tiles(offsetQuads, avx512.gemm)
		table.WriteString("}\n")
	})
	asm.Generate()
	const file = "routines_amd64.s"
	writeFile(file, encodeDots(string(must(os.ReadFile(file)))))
	writeGo("tables_amd64.go", tablesHead+table.String()+"}\n")
}

func (x *x86) lanes() int    { return x.width }
func (x *x86) wide() machine { return x }
func (x *x86) is512() bool   { return x.width == 16 }

func op(register any) operand.Op { return register.(operand.Op) }

func memory(a address) operand.Mem {
	m := operand.Mem{Base: a.base.(reg.Register), Disp: a.offset}
	if a.index != nil {
		m = m.Idx(a.index.(reg.Register), uint8(a.scale))
	}
	return m
}

func (x *x86) begin(name, signature string) {
	asm.TEXT(name, asm.NOSPLIT, signature)
	asm.Pragma("noescape")
}

func (x *x86) end() {
	asm.VZEROUPPER()
	asm.RET()
}

func (x *x86) argument(name string) general { return asm.Load(asm.Param(name), asm.GP64()) }

func (x *x86) newCounter() general {
	counter := asm.GP64()
	asm.XORQ(counter, counter)
	return counter
}

func (x *x86) copyOf(source general) general {
	target := asm.GP64()
	asm.MOVQ(op(source), target)
	return target
}

func (x *x86) advance(pointer general, bytes int) { asm.ADDQ(operand.U32(bytes), op(pointer)) }
func (x *x86) addTo(total, term general)          { asm.ADDQ(op(term), op(total)) }
func (x *x86) multiplyBy(product, factor general) { asm.IMULQ(op(factor), op(product)) }
func (x *x86) halve(number general)               { asm.SHRQ(operand.U8(1), op(number)) }
func (x *x86) label(name string)                  { asm.Label(name) }
func (x *x86) jump(label string)                  { asm.JMP(operand.LabelRef(label)) }

func (x *x86) addArgument(total general, name string) {
	asm.ADDQ(must(asm.Param(name).Resolve()).Addr, op(total))
}

func (x *x86) jumpIfZero(count general, label string) {
	asm.TESTQ(op(count), op(count))
	asm.JZ(operand.LabelRef(label))
}

func (x *x86) jumpIfLess(a, b general, label string) {
	asm.CMPQ(op(a), op(b))
	asm.JLT(operand.LabelRef(label))
}

func (x *x86) countDown(count general, label string, ifZero bool) {
	asm.DECQ(op(count))
	if ifZero {
		asm.JZ(operand.LabelRef(label))
	} else {
		asm.JNZ(operand.LabelRef(label))
	}
}

func (x *x86) prefetch(a address, isFirst bool) {
	if isFirst {
		asm.PREFETCHT0(memory(a))
	} else {
		asm.PREFETCHT1(memory(a))
	}
}

// result adds a new register to the operands of an instruction.
func (x *x86) result(instruction func(...operand.Op), operands ...operand.Op) reg.VecVirtual {
	y := x.newVector()
	instruction(append(operands, y)...)
	return y
}

func (x *x86) load(a address, t floatType) vector {
	switch t {
	case bfloat16Type:
		return x.shift(left, x.result(asm.VPMOVZXWD, memory(a)), 16)
	case float16Type:
		return x.result(asm.VCVTPH2PS, memory(a))
	default:
		return x.result(asm.VMOVUPS, memory(a))
	}
}

func (x *x86) broadcast(a address, t floatType) vector {
	switch t {
	case bfloat16Type:
		return x.shift(left, x.result(asm.VPBROADCASTW, memory(a)), 16)
	case float16Type:
		whole := x.newVector()
		half := whole.AsX()
		if x.is512() {
			half = whole.AsY()
		}
		asm.VPBROADCASTW(memory(a), half)
		asm.VCVTPH2PS(half, whole)
		return whole
	default:
		return x.result(asm.VBROADCASTSS, memory(a))
	}
}

func (x *x86) loadRow(a address, count int) (row []vector) {
	for number := range count {
		row = append(row, x.load(a.plus(number*x.width*floatBytes), float32Type))
	}
	return row
}

func (x *x86) loadBytes(a address) vector  { return x.result(asm.VPMOVSXBD, memory(a)) }
func (x *x86) loadFactor(a address) vector { return x.broadcast(a, float32Type) }
func (x *x86) store(a address, v vector)   { asm.VMOVUPS(op(v), memory(a)) }

func (x *x86) storeFloat16(a address, v vector) {
	const toNearestEven = 0
	asm.VCVTPS2PH(operand.U8(toNearestEven), op(v), memory(a))
}

func (x *x86) storeLowHalves(a address, v vector) {
	if x.is512() {
		asm.VPMOVDW(op(v), memory(a))
		return
	}
	upper := asm.XMM()
	asm.VEXTRACTI128(operand.U8(1), op(v), upper)
	asm.VPACKUSDW(upper, v.(reg.VecVirtual).AsX(), upper)
	asm.VMOVDQU(upper, memory(a))
}

// constants keeps numbers in memory, as whole vectors, since AVX2 has too few registers for them.
var constants = map[uint32]operand.Mem{}

func (x *x86) constant(pattern uint32) vector {
	if _, known := constants[pattern]; !known {
		constants[pattern] = asm.GLOBL(fmt.Sprintf("number%08x", pattern), asm.RODATA|asm.NOPTR)
		for lane := range 16 {
			asm.DATA(lane*floatBytes, operand.U32(pattern))
		}
	}
	return constants[pattern]
}

func (x *x86) filled(pattern uint32) vector { return x.copy(x.constant(pattern)) }
func (x *x86) copy(v vector) vector         { return x.result(asm.VMOVUPS, op(v)) }

func (x *x86) zero() vector {
	y := x.newVector()
	asm.VXORPS(y, y, y)
	return y
}

var x86Operations = map[operation]func(...operand.Op){
	add:           asm.VADDPS,
	subtract:      asm.VSUBPS,
	multiply:      asm.VMULPS,
	divide:        asm.VDIVPS,
	larger:        asm.VMAXPS,
	largerOrNaN:   asm.VMAXPS,
	smallerOrNaN:  asm.VMINPS,
	and:           asm.VANDPS,
	or:            asm.VORPS,
	addIntegers:   asm.VPADDD,
	largerInteger: asm.VPMAXSD,
}

var (
	x86Functions = map[function]func(...operand.Op){squareRoot: asm.VSQRTPS, toFloat: asm.VCVTDQ2PS, toNearestInteger: asm.VCVTPS2DQ}
	x86Shifts    = map[shift]func(...operand.Op){left: asm.VPSLLD, right: asm.VPSRLD, rightSigned: asm.VPSRAD}
)

func (x *x86) apply(o operation, a, b vector) vector   { return x.result(x86Operations[o], op(b), op(a)) }
func (x *x86) accumulate(o operation, total, b vector) { x86Operations[o](op(b), op(total), op(total)) }
func (x *x86) call(f function, v vector) vector        { return x.result(x86Functions[f], op(v)) }
func (x *x86) addProduct(sum, a, b vector)             { asm.VFMADD231PS(op(b), op(a), op(sum)) }
func (x *x86) addProductWith(sum, a vector, b address) { x.addProduct(sum, a, memory(b)) }
func (x *x86) subtractProduct(sum, a, b vector)        { asm.VFNMADD231PS(op(b), op(a), op(sum)) }

func (x *x86) shift(direction shift, v vector, bits int) vector {
	return x.result(x86Shifts[direction], operand.U8(bits), op(v))
}

func (x *x86) multiplyAdd(a, b, c vector) vector {
	asm.VFMADD213PS(op(c), op(b), op(a))
	return a
}

func (x *x86) replaceWhereNaN(tested, v, replacement vector) vector {
	const unordered = operand.U8(3)
	if x.is512() {
		isNaN := asm.K()
		asm.VCMPPS(unordered, op(tested), op(tested), isNaN)
		asm.VBLENDMPS(op(replacement), op(v), isNaN, op(v))
		return v
	}
	asm.VCMPPS(unordered, op(tested), op(tested), op(tested))
	asm.VBLENDVPS(op(tested), op(replacement), op(v), op(v))
	return v
}

func (x *x86) addWords(kind string, sum, words, factor vector) {
	switch kind {
	case integerPairs:
		// Unlike VPMADDUBSW on bytes, this cannot saturate.
		x.accumulate(addIntegers, sum, x.result(asm.VPMADDWD, op(words), op(factor)))
	case offsetQuads:
		asm.VPDPBUSD(op(words), op(factor), op(sum))
	case bfloat16Pairs:
		// avo and Go's assembler lack VDPBF16PS. This has the same operands, and stands in for it until encodeDots.
		asm.VPDPWSSD(op(words), op(factor), op(sum))
	default:
		x.addProduct(sum, factor, words)
	}
}
