// Command generate writes the assembly of package matmul.
package main

import (
	"fmt"

	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"executorch_go/internal/kernels/assembly"
)

const (
	// A tile is some rows of x against this many vectors of the weight.
	tileVectors = 4
	cacheLine   = 64
	signature   = "func(x *float32, w *byte, wStride, depth int, y *float32, yStride int, a, b uintptr)"
)

type isa struct {
	name string
	// maxRows leaves a register for each row of x and one for the weight, beside the sums.
	lanes, maxRows int
	vector         func() reg.VecVirtual
}

type element struct {
	name  string
	size  int
	widen func(from operand.Mem, to reg.VecVirtual)
}

var (
	isas     = []isa{{"AVX2", 8, 3, asm.YMM}, {"AVX512", 16, 6, asm.ZMM}}
	elements = []element{
		{"F32", 4, func(from operand.Mem, to reg.VecVirtual) { asm.VMOVUPS(from, to) }},
		{"F16", 2, func(from operand.Mem, to reg.VecVirtual) { asm.VCVTPH2PS(from, to) }},
		{"BF16", 2, func(from operand.Mem, to reg.VecVirtual) {
			asm.VPMOVZXWD(from, to)
			asm.VPSLLD(operand.U8(16), to, to)
		}},
	}
)

func main() {
	asm.ConstraintExpr("amd64")
	for _, set := range isas {
		for _, kind := range elements {
			for rows := 1; rows <= set.maxRows; rows++ {
				tile{set, kind, rows}.dot()
				tile{set, kind, rows}.sweep()
			}
		}
	}
	vendor()
	asm.Generate()
}

// vendor returns the first four letters of the processor's maker, which x/sys/cpu does not give.
func vendor() {
	asm.TEXT("vendor", asm.NOSPLIT, "func() uint32")
	asm.XORL(reg.EAX, reg.EAX)
	asm.CPUID()
	asm.Store(reg.EBX, asm.ReturnIndex(0))
	asm.RET()
}

type tile struct {
	isa     isa
	element element
	rows    int
}

func (t tile) begin(name string) {
	asm.TEXT(fmt.Sprintf("%s%s%sRows%d", name, t.isa.name, t.element.name, t.rows), asm.NOSPLIT, signature)
	asm.Pragma("noescape")
}

func copyOf(source reg.Register) reg.Register {
	target := asm.GP64()
	asm.MOVQ(source, target)
	return target
}

func advance(pointer reg.Register, bytes int) { asm.ADDQ(operand.U32(bytes), pointer) }

func (t tile) zeroedSums() [][tileVectors]reg.VecVirtual {
	sums := make([][tileVectors]reg.VecVirtual, t.rows)
	for row := range sums {
		for v := range tileVectors {
			sums[row][v] = t.isa.vector()
			asm.VXORPS(sums[row][v], sums[row][v], sums[row][v])
		}
	}
	return sums
}

// multiply adds one step of products to the sums.
func (t tile) multiply(sums [][tileVectors]reg.VecVirtual, loadX func(row int, to reg.VecVirtual), weightAt func(v int) operand.Mem) {
	xs := make([]reg.VecVirtual, t.rows)
	for row := range xs {
		xs[row] = t.isa.vector()
		loadX(row, xs[row])
	}
	for v := range tileVectors {
		weight := t.isa.vector()
		t.element.widen(weightAt(v), weight)
		for row, x := range xs {
			asm.VFMADD231PS(weight, x, sums[row][v])
		}
	}
}

// dot adds to y the products of rows of x with four rows of the weight, over depth vectors.
// It prefetches from a and b at the pace at which it reads a row.
func (t tile) dot() {
	t.begin("dot")
	x := assembly.Argument("x")
	w := assembly.Argument("w")
	stride := assembly.Argument("wStride")
	depth := assembly.Argument("depth")
	a := assembly.Argument("a")
	b := assembly.Argument("b")
	lower := asm.GP64()
	asm.LEAQ(operand.Mem{Base: w, Index: stride, Scale: 2}, lower)
	weightRows := []operand.Mem{
		assembly.At(w, 0),
		assembly.At(w, 0).Idx(stride, 1),
		assembly.At(lower, 0),
		assembly.At(lower, 0).Idx(stride, 1),
	}
	sums := t.zeroedSums()

	asm.Label("step")
	asm.PREFETCHT1(assembly.At(a, 0))
	asm.PREFETCHT1(assembly.At(b, 0))
	t.multiply(sums,
		func(row int, to reg.VecVirtual) { asm.VMOVUPS(assembly.At(x, 4*row*t.isa.lanes), to) },
		func(v int) operand.Mem { return weightRows[v] })
	advance(x, 4*t.rows*t.isa.lanes)
	for _, pointer := range []reg.Register{w, lower, a, b} {
		advance(pointer, t.isa.lanes*t.element.size)
	}
	assembly.RepeatWhile(depth, "step")

	y, yStride := assembly.Argument("y"), assembly.Argument("yStride")
	for _, row := range sums {
		total := t.addAcross(row)
		asm.VADDPS(assembly.At(y, 0), total, total)
		asm.VMOVUPS(total, assembly.At(y, 0))
		asm.ADDQ(yStride, y)
	}
	asm.VZEROUPPER()
	asm.RET()
}

// addAcross gives the sum of each vector's lanes, in one register of four. It interleaves rather than
// using VHADDPS, which cannot reach the upper sixteen registers.
func (t tile) addAcross(sums [tileVectors]reg.VecVirtual) reg.Register {
	spare := t.isa.vector()
	fold := func(low, high func(...operand.Op), left, right reg.VecVirtual) {
		high(right, left, spare)
		low(right, left, left)
		asm.VADDPS(spare, left, left)
	}
	fold(asm.VUNPCKLPS, asm.VUNPCKHPS, sums[0], sums[1])
	fold(asm.VUNPCKLPS, asm.VUNPCKHPS, sums[2], sums[3])
	fold(asm.VUNPCKLPD, asm.VUNPCKHPD, sums[0], sums[2])
	total := sums[0]
	if t.isa.lanes == 16 {
		asm.VEXTRACTF32X8(operand.U8(1), total, spare.AsY())
		asm.VADDPS(spare.AsY(), total.AsY(), total.AsY())
		asm.VEXTRACTF32X4(operand.U8(1), total.AsY(), spare.AsX())
	} else {
		asm.VEXTRACTF128(operand.U8(1), total, spare.AsX())
	}
	asm.VADDPS(spare.AsX(), total.AsX(), total.AsX())
	return total.AsX()
}

// sweep adds to y the products of rows of x with depth rows of the weight, across a tiles of columns.
// It prefetches the weight b bytes ahead of what it reads.
func (t tile) sweep() {
	t.begin("sweep")
	x := assembly.Argument("x")
	w := assembly.Argument("w")
	stride := assembly.Argument("wStride")
	depth := assembly.Argument("depth")
	y := assembly.Argument("y")
	yStride := assembly.Argument("yStride")
	tiles := assembly.Argument("a")
	ahead := assembly.Argument("b")
	vectorBytes := t.isa.lanes * t.element.size

	asm.Label("tile")
	sums := t.zeroedSums()
	xAt, wAt, remaining := copyOf(x), copyOf(w), copyOf(depth)
	asm.Label("step")
	for offset := 0; offset < tileVectors*vectorBytes; offset += cacheLine {
		asm.PREFETCHT1(assembly.At(wAt, offset).Idx(ahead, 1))
	}
	t.multiply(sums,
		func(row int, to reg.VecVirtual) { asm.VBROADCASTSS(assembly.At(xAt, 4*row), to) },
		func(v int) operand.Mem { return assembly.At(wAt, v*vectorBytes) })
	advance(xAt, 4*t.rows)
	asm.ADDQ(stride, wAt)
	assembly.RepeatWhile(remaining, "step")

	yAt := copyOf(y)
	for _, row := range sums {
		for v, sum := range row {
			asm.VADDPS(assembly.At(yAt, 4*v*t.isa.lanes), sum, sum)
			asm.VMOVUPS(sum, assembly.At(yAt, 4*v*t.isa.lanes))
		}
		asm.ADDQ(yStride, yAt)
	}
	advance(w, tileVectors*vectorBytes)
	advance(y, 4*tileVectors*t.isa.lanes)
	assembly.RepeatWhile(tiles, "tile")
	asm.VZEROUPPER()
	asm.RET()
}
