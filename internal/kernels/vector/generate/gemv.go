package main

import "fmt"

const (
	// A tile is some rows of x against this many vectors of the weight.
	tileVectors = 4
	cacheLine   = 64

	dotSignature  = "func(x, w *byte, wStride, vectors int, y *byte, yStride int, aheadA, aheadB uintptr)"
	axpySignature = "func(x, w *byte, wStride, depth int, y *byte, yStride, tiles, ahead int)"
)

// gemv writes the micro-kernels for some rows of x and a weight of one type.
type gemv struct {
	writer
	weightType floatType
	rows       int
}

func (w writer) gemvRoutines() {
	for _, weightType := range floatTypes {
		for row := range w.gemvRows {
			t := gemv{writer: w, weightType: weightType, rows: row + 1}
			w.routine(weightType.place(fmt.Sprintf("dot[%d]", row)), dotSignature)
			t.dot()
			w.routine(weightType.place(fmt.Sprintf("axpy[%d]", row)), axpySignature)
			t.axpy()
		}
	}
}

// step adds one step of products to the sums.
func (t gemv) step(sums [][]vector, loadX func(row int) vector, weightAt func(v int) address) {
	xs := make([]vector, t.rows)
	for row := range xs {
		xs[row] = loadX(row)
	}
	for v := range tileVectors {
		weight := t.load(weightAt(v), t.weightType)
		for row, x := range xs {
			t.addProduct(sums[row][v], x, weight)
		}
	}
}

func (t gemv) dot() {
	x := t.argument("x")
	w := t.argument("w")
	stride := t.argument("wStride")
	depth := t.argument("vectors")
	a := t.argument("aheadA")
	b := t.argument("aheadB")
	lower := t.copyOf(w)
	t.addTo(lower, stride)
	t.addTo(lower, stride)
	weightRows := []address{at(w, 0), at(w, 0).indexed(stride, 1), at(lower, 0), at(lower, 0).indexed(stride, 1)}
	sums := zeros(t, t.rows, tileVectors)

	t.label("step")
	t.prefetch(at(a, 0), false)
	t.prefetch(at(b, 0), false)
	t.step(sums,
		func(row int) vector { return t.load(at(x, floatBytes*row*t.lanes()), float32Type) },
		func(v int) address { return weightRows[v] })
	t.advance(x, floatBytes*t.rows*t.lanes())
	for _, pointer := range []general{w, lower, a, b} {
		t.advance(pointer, t.lanes()*t.weightType.bytes)
	}
	repeatWhile(t, depth, "step")

	y, yStride := t.argument("y"), t.argument("yStride")
	for _, row := range sums {
		t.addAcross(at(y, 0), row)
		t.addTo(y, yStride)
	}
	t.end()
}

func (t gemv) axpy() {
	x := t.argument("x")
	w := t.argument("w")
	stride := t.argument("wStride")
	depth := t.argument("depth")
	y := t.argument("y")
	yStride := t.argument("yStride")
	tiles := t.argument("tiles")
	ahead := t.argument("ahead")
	vectorBytes := t.lanes() * t.weightType.bytes

	t.label("tile")
	sums := zeros(t, t.rows, tileVectors)
	xAt, wAt, remaining := t.copyOf(x), t.copyOf(w), t.copyOf(depth)
	t.label("step")
	for offset := 0; offset < tileVectors*vectorBytes; offset += cacheLine {
		t.prefetch(at(wAt, offset).indexed(ahead, 1), false)
	}
	t.step(sums,
		func(row int) vector { return t.broadcast(at(xAt, floatBytes*row), float32Type) },
		func(v int) address { return at(wAt, v*vectorBytes) })
	t.advance(xAt, floatBytes*t.rows)
	t.addTo(wAt, stride)
	repeatWhile(t, remaining, "step")

	yAt := t.copyOf(y)
	for _, row := range sums {
		for v, sum := range row {
			place := at(yAt, floatBytes*v*t.lanes())
			t.store(place, t.apply(add, sum, t.load(place, float32Type)))
		}
		t.addTo(yAt, yStride)
	}
	t.advance(w, tileVectors*vectorBytes)
	t.advance(y, floatBytes*tileVectors*t.lanes())
	repeatWhile(t, tiles, "tile")
	t.end()
}
