package main

const transposedSide = 8

// conversions write a to y in another type, and prefetch b.
func (w writer) conversions() {
	for _, t := range floatTypes {
		w.routine(t.place("widen"), gridSignature)
		w.loop(nil, func(g grid) {
			w.prefetch(g.at(g.b, t.bytes), true)
			w.store(g.at(g.y, floatBytes), w.load(g.at(g.a, t.bytes), t))
		}, nil)

		w.routine(t.place("narrow"), gridSignature)
		store := w.narrowing(t)
		w.loop(nil, func(g grid) {
			w.prefetch(g.at(g.b, t.bytes), true)
			store(g.at(g.y, t.bytes), w.floatsAt(g, g.a))
		}, nil)
	}
}

func (w writer) narrowing(t floatType) func(address, vector) {
	switch t {
	case float32Type:
		return w.store
	case float16Type:
		return w.storeFloat16
	}
	one, underHalf, nan := w.filled(1), w.filled(0x7fff), w.filled(0x7fc0)
	return func(to address, x vector) {
		// A tie goes up only from an odd number.
		isOdd := w.apply(and, w.shift(right, x, 16), one)
		rounded := w.apply(addIntegers, w.apply(addIntegers, isOdd, underHalf), x)
		w.storeLowHalves(to, w.replaceWhereNaN(x, w.shift(right, rounded, 16), nan))
	}
}

// pairRows rounds a row of a and one of b to bfloat16, and makes a word of each two.
func (w writer) pairRows() {
	w.routine("pairRows", gridSignature)
	half, upper := w.filled(0x8000), w.filled(0xffff0000)
	w.loop(nil, func(g grid) {
		low := w.shift(right, w.apply(addIntegers, w.floatsAt(g, g.a), half), 16)
		high := w.apply(and, w.apply(addIntegers, w.floatsAt(g, g.b), half), upper)
		w.store(g.at(g.y, floatBytes), w.apply(or, low, high))
	}, nil)
}

// transpose writes some rows of a as columns of y, in the given number of square blocks.
func (w writer) transpose() {
	w.routine("transpose", "func(y, a *byte, yStride, aStride, blocks int)")
	y := w.argument("y")
	a := w.argument("a")
	yStride := w.argument("yStride")
	aStride := w.argument("aStride")
	blocks := w.argument("blocks")
	w.label("block")
	// Both pointers move down a row at a time.
	w.transposeBlock(y, w.copyOf(a), yStride, aStride)
	w.advance(a, transposedSide*floatBytes)
	repeatWhile(w, blocks, "block")
	w.end()
}
