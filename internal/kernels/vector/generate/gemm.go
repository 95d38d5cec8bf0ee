package main

import "fmt"

const (
	gemmRows      = 6
	gemmSignature = "func(y, a, b *byte, yStride, aStride, aStep, bStride, depth int, adds bool)"
)

// The kinds of arithmetic, as package vector names them.
const (
	floats        = "Floats"
	bfloat16Pairs = "BFloat16Pairs"
	integerPairs  = "IntegerPairs"
	integerQuads  = "IntegerQuads"
	integerOctets = "IntegerOctets"
	offsetQuads   = "OffsetQuads"
)

// gemmTiles writes a micro-kernel for each size of tile.
func (w writer) gemmTiles(kind string, write func(kind string, rows, vectors int)) {
	for row := range gemmRows {
		for vector := range w.gemmVectors {
			w.routine(fmt.Sprintf("gemm[%s][%d][%d]", kind, row, vector), gemmSignature)
			write(kind, row+1, vector+1)
		}
	}
}

// int8Tiles also makes them the ones that products in int8 use.
func (w writer) int8Tiles(kind string, write func(kind string, rows, vectors int)) {
	w.gemmTiles(kind, write)
	fmt.Fprintf(w.table, "t.int8 = %s\n", kind)
}

// leftRows gives the addresses of a tile's rows of a, and the pointers that those move with.
func (w writer) leftRows() (rows []address, pointers []general) {
	a, stride := w.argument("a"), w.argument("aStride")
	// With registers to spare, a step moves one pointer less.
	if _, isNEON := w.machine.(neon); isNEON {
		rows = []address{at(a, 0)}
		for offset := w.newCounter(); len(rows) < gemmRows; {
			offset = w.copyOf(offset)
			w.addTo(offset, stride)
			rows = append(rows, at(a, 0).indexed(offset, 1))
		}
		return rows, []general{a}
	}
	twice, fourth := w.copyOf(stride), w.copyOf(a)
	w.addTo(twice, stride)
	w.addTo(fourth, twice)
	w.addTo(fourth, stride)
	pointers = []general{a, fourth}
	for _, base := range pointers {
		rows = append(rows, at(base, 0), at(base, 0).indexed(stride, 1), at(base, 0).indexed(twice, 1))
	}
	return rows, pointers
}

func (w writer) gemm(kind string, rows, vectors int) {
	b := w.argument("b")
	depth := w.argument("depth")
	aStep := w.argument("aStep")
	bStride := w.argument("bStride")
	leftRows, pointers := w.leftRows()
	sums := zeros(w, rows, vectors)
	w.eachSum(sums, func(_ vector, place address) { w.prefetch(place, true) })

	w.label("step")
	words := w.loadRow(at(b, 0), vectors)
	for row := range sums {
		factor := w.loadFactor(leftRows[row])
		for vector, sum := range sums[row] {
			w.addWords(kind, sum, words[vector], factor)
		}
	}
	for _, pointer := range pointers {
		w.addTo(pointer, aStep)
	}
	w.addTo(b, bStride)
	repeatWhile(w, depth, "step")
	w.storeSums(kind, sums)
}

func (w writer) eachSum(sums [][]vector, visit func(sum vector, place address)) {
	y, yStride := w.argument("y"), w.argument("yStride")
	for _, row := range sums {
		for vector, sum := range row {
			visit(sum, at(y, vector*w.lanes()*floatBytes))
		}
		w.addTo(y, yStride)
	}
}

// storeSums ends a micro-kernel.
func (w writer) storeSums(kind string, sums [][]vector) {
	op := addIntegers
	if kind == floats || kind == bfloat16Pairs {
		op = add
	}
	w.jumpIfZero(w.argument("adds"), "store")
	w.eachSum(sums, func(sum vector, place address) { w.accumulate(op, sum, w.load(place, float32Type)) })
	w.label("store")
	w.eachSum(sums, func(sum vector, place address) { w.store(place, sum) })
	w.end()
}
