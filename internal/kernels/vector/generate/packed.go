package main

import (
	"fmt"
	"math"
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
	writer
	bits int
	// scaleType is also what the products of levels and scales are rounded to.
	scaleType floatType
}

func (w writer) packedRoutines() {
	for _, bits := range []int{4, 8} {
		for _, scaleType := range floatTypes {
			p := packed{writer: w, bits: bits, scaleType: scaleType}
			p.expand()
			p.dot(1)
			p.dot(4)
		}
	}
}

func (p packed) beginRoutine(name string) {
	p.routine(p.scaleType.place(fmt.Sprintf("int%d.%s", p.bits, name)), packedSignature)
}

// expand writes the elements to rows of y.
func (p packed) expand() {
	p.beginRoutine("expand")
	p.walk(
		func(row general) general { return p.inRow("y", "yStride", row) },
		func(y general, number int, elements vector) { p.store(at(y, number*p.lanes()*floatBytes), elements) },
		func(general) {})
}

// dot adds the product of each row of the matrix with one or four rows of x to y, which has a row for each of x's.
func (p packed) dot(xRows int) {
	p.beginRoutine(fmt.Sprint("dot", xRows))
	// A single sum would make each step wait for the one before.
	var sums []vector
	xStride := p.argument("xStride")
	threeStrides := p.copyOf(xStride)
	p.addTo(threeStrides, xStride)
	p.addTo(threeStrides, xStride)
	p.walk(
		func(general) general {
			sums = zeros(p, 1, 4)[0]
			return p.argument("x")
		},
		func(x general, number int, elements vector) {
			first := at(x, number*p.lanes()*floatBytes)
			places := []address{first, first.indexed(xStride, 1), first.indexed(xStride, 2), first.indexed(threeStrides, 1)}
			for xRow, place := range places[:xRows] {
				p.addProductWith(sums[(number*xRows+xRow)%len(sums)], elements, place)
			}
		},
		func(row general) {
			for _, other := range sums[xRows:] {
				p.accumulate(add, sums[0], other)
			}
			y := p.argument("y")
			for _, sum := range sums[:xRows] {
				p.foldInto(at(y, 0).indexed(row, floatBytes), sum, add)
				p.addArgument(y, "yStride")
			}
		})
}

func (p packed) times(count general, stride string) general {
	product := p.argument(stride)
	p.multiplyBy(product, count)
	return product
}

func (p packed) inRow(base, stride string, row general) general {
	start := p.times(row, stride)
	p.addArgument(start, base)
	return start
}

// walk goes through rows, groups and blocks. first gives the address of a row's floats, which each is then given
// with every vector of a block.
func (p packed) walk(first func(row general) general, each func(general, int, vector), last func(row general)) {
	ahead := p.argument("ahead")
	levelsAhead, scalesAhead := p.times(ahead, "levelStride"), p.times(ahead, "scaleStride")
	startGroup := p.decoder()
	row := p.newCounter()

	p.label("row")
	floats := first(row)
	levels, scales := p.inRow("levels", "levelStride", row), p.inRow("scales", "scaleStride", row)
	var zeros general
	if p.bits == 8 {
		zeros = p.inRow("zeros", "zeroStride", row)
	}
	prefetchLevels := func() { p.prefetch(at(levels, 0).indexed(levelsAhead, 1), true) }
	prefetchScales := func() { p.prefetch(at(scales, 0).indexed(scalesAhead, 1), true) }
	skip := func(blocks int) {
		p.advance(levels, blocks*block*p.bits/8)
		p.advance(floats, blocks*block*floatBytes)
	}

	if p.bits == 4 {
		leaps := p.argument("leaps")
		p.jumpIfZero(leaps, "leapt")
		p.label("leap")
		prefetchLevels()
		prefetchScales()
		for number := range leap {
			decode := startGroup(at(scales, number*p.scaleType.bytes), at(zeros, 0))
			decode(at(levels, number*block/2), func(inBlock int, elements vector) {
				each(floats, number*block/p.lanes()+inBlock, elements)
			})
		}
		skip(leap)
		p.advance(scales, leap*p.scaleType.bytes)
		repeatWhile(p, leaps, "leap")
		p.label("leapt")
	}

	leftInRow, leftInGroup := p.argument("blocks"), p.argument("firstBlocks")
	p.jumpIfZero(leftInRow, "rowEnd")
	p.label("group")
	prefetchScales()
	decode := startGroup(at(scales, 0), at(zeros, 0))
	p.addArgument(scales, "scaleStep")
	if p.bits == 8 {
		p.addArgument(zeros, "zeroStep")
	}
	p.label("block")
	prefetchLevels()
	decode(at(levels, 0), func(number int, elements vector) { each(floats, number, elements) })
	skip(1)
	p.countDown(leftInRow, "rowEnd", true)
	repeatWhile(p, leftInGroup, "block")
	p.addArgument(leftInGroup, "groupBlocks")
	p.jump("group")

	p.label("rowEnd")
	last(row)
	p.advance(row, 1)
	p.jumpIfLess(row, p.argument("rows"), "row")
	p.end()
}

// A groupStarter emits the work of a group's start, and gives what emits that of a block.
type (
	groupStarter func(scale, zero address) blockDecoder
	blockDecoder func(levels address, use func(number int, elements vector))
)

func (p packed) decoder() groupStarter {
	x, isX86 := p.machine.(*x86)
	switch {
	case p.bits == 8:
		return p.decodeBytes
	case isX86 && x.is512():
		return x.nibbleTable(p.scaleType)
	default:
		return p.decodeNibbles
	}
}

// multiplier gives what multiplies by a scale and rounds to its dtype, in two instructions.
// x·(2ⁿ + 1), rounded, less x·2ⁿ is x without its last n bits. That needs x to be exact in a float32, with its
// last bit 0 for ties, and a level times a 16-bit scale is.
func (p packed) multiplier(scaleAt address) func(factor vector) vector {
	scale := p.broadcast(scaleAt, p.scaleType)
	if p.scaleType.lostBits == 0 {
		return func(factor vector) vector { return p.apply(multiply, factor, scale) }
	}
	power := math.Ldexp(1, p.scaleType.lostBits)
	raised, shifted := p.apply(multiply, scale, p.number(power+1)), p.apply(multiply, scale, p.number(power))
	return func(factor vector) vector {
		product := p.apply(multiply, factor, raised)
		p.subtractProduct(product, factor, shifted)
		return product
	}
}

func (p packed) decodeBytes(scale, zeroAt address) blockDecoder {
	scaled, zero := p.multiplier(scale), p.broadcast(zeroAt, float32Type)
	return func(levels address, use func(int, vector)) {
		for number := range block / p.lanes() {
			level := p.call(toFloat, p.loadBytes(levels.plus(number*p.lanes())))
			use(number, scaled(p.apply(subtract, level, zero)))
		}
	}
}

func (p packed) decodeNibbles(scale, _ address) blockDecoder {
	scaled := p.multiplier(scale)
	return func(levels address, use func(int, vector)) {
		half := block / 2 / p.lanes()
		for number := range half {
			both := p.loadBytes(levels.plus(number * p.lanes()))
			use(number, scaled(p.call(toFloat, p.shift(rightSigned, p.shift(left, both, 28), 28))))
			use(half+number, scaled(p.call(toFloat, p.shift(rightSigned, both, 4))))
		}
	}
}
