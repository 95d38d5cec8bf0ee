package main

import (
	"fmt"
	"math"

	asm "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	// block is the number of levels that a routine reads in one step.
	block = 32
	// leap is the number of blocks that are read at once where each has its own scale, as by default.
	leap = 4
	// A row starts with that many leaps, and then has firstBlocks left in its group. The row that is ahead rows further
	// on is prefetched.
	packedSignature = "func(y, x, levels, scales, zeros, tables *byte, yStride, xStride, levelStride, scaleStride, scaleStep, " +
		"zeroStride, zeroStep, leaps, firstBlocks, groupBlocks, blocks, rows, ahead int)"
)

// packed writes the routines for one kind of matrix.
type packed struct {
	isa
	bits int
	// scaleType is also what the products of levels and scales are rounded to.
	scaleType floatType
}

func (s isa) packedRoutines() {
	for _, bits := range []int{4, 8} {
		for _, scaleType := range floatTypes {
			p := packed{isa: s, bits: bits, scaleType: scaleType}
			p.expand()
			p.dot(1)
			p.dot(4)
		}
	}
}

func (p packed) beginRoutine(name string) {
	p.begin(p.scaleType.place(fmt.Sprintf("int%d.%s", p.bits, name)), packedSignature)
}

// expand writes the elements to rows of y.
func (p packed) expand() {
	p.beginRoutine("expand")
	p.walk(
		func(row reg.Register) reg.Register { return inRow("y", "yStride", row) },
		func(y reg.Register, vector int, elements reg.VecVirtual) {
			asm.VMOVUPS(elements, at(y, vector*p.lanes*floatBytes))
		},
		func(reg.Register) {})
}

// dot adds the product of each row of the matrix with one or four rows of x to y, which has a row for each of x's.
func (p packed) dot(xRows int) {
	p.beginRoutine(fmt.Sprint("dot", xRows))
	// A single sum would make each step wait for the one before.
	var sums []reg.VecVirtual
	xStride, threeStrides := argument("xStride"), asm.GP64()
	asm.LEAQ(operand.Mem{Base: xStride, Index: xStride, Scale: 2}, threeStrides)
	p.walk(
		func(reg.Register) reg.Register {
			sums = p.zeros(1, 4)[0]
			return argument("x")
		},
		func(x reg.Register, vector int, elements reg.VecVirtual) {
			first := at(x, vector*p.lanes*floatBytes)
			places := []operand.Mem{first, first.Idx(xStride, 1), first.Idx(xStride, 2), first.Idx(threeStrides, 1)}
			for xRow, place := range places[:xRows] {
				asm.VFMADD231PS(place, elements, sums[(vector*xRows+xRow)%len(sums)])
			}
		},
		func(row reg.Register) {
			for _, other := range sums[xRows:] {
				asm.VADDPS(other, sums[0], sums[0])
			}
			y := argument("y")
			for _, sum := range sums[:xRows] {
				p.foldInto(at(y, 0).Idx(row, floatBytes), sum, asm.VADDPS)
				asm.ADDQ(stacked("yStride"), y)
			}
		})
}

// stacked is an argument where it lies, which spares a register.
func stacked(name string) operand.Mem {
	resolved, err := asm.Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return resolved.Addr
}

func times(count reg.Register, stride string) reg.Register {
	product := argument(stride)
	asm.IMULQ(count, product)
	return product
}

func inRow(base, stride string, row reg.Register) reg.Register {
	address := times(row, stride)
	asm.ADDQ(stacked(base), address)
	return address
}

// walk goes through rows, groups and blocks. first gives the address of a row's floats, which each is then given
// with every vector of a block.
func (p packed) walk(first func(row reg.Register) reg.Register, each func(reg.Register, int, reg.VecVirtual), last func(row reg.Register)) {
	row, ahead := asm.GP64(), argument("ahead")
	levelsAhead, scalesAhead := times(ahead, "levelStride"), times(ahead, "scaleStride")
	startGroup := p.decoder()
	asm.XORQ(row, row)

	asm.Label("row")
	floats := first(row)
	levels, scales := inRow("levels", "levelStride", row), inRow("scales", "scaleStride", row)
	var zeros reg.Register
	if p.bits == 8 {
		zeros = inRow("zeros", "zeroStride", row)
	}
	prefetchLevels := func() { asm.PREFETCHT0(at(levels, 0).Idx(levelsAhead, 1)) }
	prefetchScales := func() { asm.PREFETCHT0(at(scales, 0).Idx(scalesAhead, 1)) }
	skip := func(blocks int) {
		advance(levels, blocks*block*p.bits/8)
		advance(floats, blocks*block*floatBytes)
	}
	if p.bits == 4 {
		leaps := argument("leaps")
		jumpIfZero(leaps, "leapt")
		asm.Label("leap")
		prefetchLevels()
		prefetchScales()
		for number := range leap {
			decode := startGroup(at(scales, number*p.scaleType.bytes), at(zeros, 0))
			decode(at(levels, number*block/2), func(vector int, elements reg.VecVirtual) {
				each(floats, number*block/p.lanes+vector, elements)
			})
		}
		skip(leap)
		advance(scales, leap*p.scaleType.bytes)
		repeatWhile(leaps, "leap")
		asm.Label("leapt")
	}
	leftInGroup, leftInRow := argument("firstBlocks"), argument("blocks")
	jumpIfZero(leftInRow, "rowEnd")

	asm.Label("group")
	prefetchScales()
	decode := startGroup(at(scales, 0), at(zeros, 0))
	asm.ADDQ(stacked("scaleStep"), scales)
	if p.bits == 8 {
		asm.ADDQ(stacked("zeroStep"), zeros)
	}

	asm.Label("block")
	prefetchLevels()
	decode(at(levels, 0), func(vector int, elements reg.VecVirtual) { each(floats, vector, elements) })
	skip(1)
	asm.DECQ(leftInRow)
	asm.JZ(operand.LabelRef("rowEnd"))
	repeatWhile(leftInGroup, "block")
	asm.MOVQ(stacked("groupBlocks"), leftInGroup)
	asm.JMP(operand.LabelRef("group"))

	asm.Label("rowEnd")
	last(row)
	asm.INCQ(row)
	asm.CMPQ(row, stacked("rows"))
	asm.JLT(operand.LabelRef("row"))
	end()
}

func jumpIfZero(count reg.Register, label string) {
	asm.TESTQ(count, count)
	asm.JZ(operand.LabelRef(label))
}

func (p packed) loadScale(from operand.Mem) reg.VecVirtual {
	scale := p.vector()
	switch p.scaleType {
	case bfloat16Type:
		asm.VPBROADCASTW(from, scale)
		asm.VPSLLD(operand.U8(16), scale, scale)
	case float16Type:
		half := scale.AsX()
		if p.lanes == 16 {
			half = scale.AsY()
		}
		asm.VPBROADCASTW(from, half)
		asm.VCVTPH2PS(half, scale)
	default:
		asm.VBROADCASTSS(from, scale)
	}
	return scale
}

// A groupStarter emits the work of a group's start, and gives what emits that of a block.
type (
	groupStarter func(scale, zero operand.Mem) blockDecoder
	blockDecoder func(levels operand.Mem, use func(vector int, elements reg.VecVirtual))
)

func (p packed) decoder() groupStarter {
	switch {
	case p.bits == 8:
		return p.decodeBytes
	case p.lanes == 16:
		return p.nibbleTable()
	default:
		return p.decodeNibbles
	}
}

// multiplier gives what multiplies by a number and rounds to the scales' dtype, in two instructions.
// x·(2ⁿ + 1), rounded, less x·2ⁿ is x without its last n bits. That needs x to be exact in a float32, with its
// last bit 0 for ties, and a level times a 16-bit scale is.
func (p packed) multiplier(number reg.VecVirtual) func(factor reg.VecVirtual) reg.VecVirtual {
	if p.scaleType.lostBits == 0 {
		return func(factor reg.VecVirtual) reg.VecVirtual {
			asm.VMULPS(number, factor, factor)
			return factor
		}
	}
	power := math.Ldexp(1, p.scaleType.lostBits)
	raised, shifted := p.vector(), p.vector()
	asm.VMULPS(constant(power+1), number, raised)
	asm.VMULPS(constant(power), number, shifted)
	return func(factor reg.VecVirtual) reg.VecVirtual {
		product := p.vector()
		asm.VMULPS(raised, factor, product)
		asm.VFNMADD231PS(shifted, factor, product)
		return product
	}
}

func (p packed) decodeBytes(scale, zeroAt operand.Mem) blockDecoder {
	scaled, zero := p.multiplier(p.loadScale(scale)), p.vector()
	asm.VBROADCASTSS(zeroAt, zero)
	return func(levels operand.Mem, use func(int, reg.VecVirtual)) {
		for vector := range block / p.lanes {
			level := p.vector()
			asm.VPMOVSXBD(levels.Offset(vector*p.lanes), level)
			asm.VCVTDQ2PS(level, level)
			asm.VSUBPS(zero, level, level)
			use(vector, scaled(level))
		}
	}
}

func (p packed) decodeNibbles(scale, _ operand.Mem) blockDecoder {
	scaled := p.multiplier(p.loadScale(scale))
	return func(levels operand.Mem, use func(int, reg.VecVirtual)) {
		half := block / 2 / p.lanes
		for vector := range half {
			low, high := p.vector(), p.vector()
			asm.VPMOVSXBD(levels.Offset(vector*p.lanes), high)
			asm.VPSLLD(operand.U8(28), high, low)
			asm.VPSRAD(operand.U8(28), low, low)
			asm.VPSRAD(operand.U8(4), high, high)
			for position, level := range []reg.VecVirtual{low, high} {
				asm.VCVTDQ2PS(level, level)
				use(position*half+vector, scaled(level))
			}
		}
	}
}

// nibbleTable looks each nibble up in a vector of the group's 16 possible elements. Tables has that vector for
// every 16-bit scale, and for a float32 scale of 1.
func (p packed) nibbleTable() groupStarter {
	const tableShift = 6
	tables := argument("tables")
	return func(scale, _ operand.Mem) blockDecoder {
		var table reg.VecVirtual
		if p.scaleType.bytes == floatBytes {
			table = p.loadScale(scale)
			asm.VMULPS(at(tables, 0), table, table)
		} else {
			offset := asm.GP64()
			asm.MOVWQZX(scale, offset)
			asm.SHLQ(operand.U8(tableShift), offset)
			table = p.load(at(tables, 0).Idx(offset, 1))
		}
		return func(levels operand.Mem, use func(int, reg.VecVirtual)) {
			nibbles, low := p.vector(), p.vector()
			asm.VPMOVZXBD(levels, nibbles)
			asm.VPERMPS(table, nibbles, low)
			use(0, low)
			asm.VPSRLD(operand.U8(4), nibbles, nibbles)
			asm.VPERMPS(table, nibbles, nibbles)
			use(1, nibbles)
		}
	}
}
