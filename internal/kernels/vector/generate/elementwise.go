package main

import "math"

// gridSignature is that of every routine that works through rows. Strides are in bytes.
const gridSignature = "func(y, a, b *byte, yStride, aStride, bStride, rows, columns int)"

// grid is the two loops of such a routine.
type grid struct{ y, a, b, column general }

func (g grid) at(base general, elementBytes int) address {
	return at(base, 0).indexed(g.column, elementBytes)
}

// loop calls first and last once for each row, if they are not nil, and each once for each vector in it.
func (w writer) loop(first, each, last func(grid)) {
	g := grid{y: w.argument("y"), a: w.argument("a"), b: w.argument("b")}
	yStride := w.argument("yStride")
	aStride := w.argument("aStride")
	bStride := w.argument("bStride")
	rows, columns := w.argument("rows"), w.argument("columns")
	w.label("row")
	if first != nil {
		first(g)
	}
	g.column = w.newCounter()
	w.label("vector")
	each(g)
	w.advance(g.column, w.lanes())
	w.jumpIfLess(g.column, columns, "vector")
	if last != nil {
		last(g)
	}
	w.addTo(g.y, yStride)
	w.addTo(g.a, aStride)
	w.addTo(g.b, bStride)
	repeatWhile(w, rows, "row")
	w.end()
}

func (w writer) floatsAt(g grid, base general) vector {
	return w.load(g.at(base, floatBytes), float32Type)
}

func (w writer) number(value float64) vector { return w.constant(bitsOf(value)) }

func (w writer) binaryOperations() {
	inOrder := func(op operation) func(a, b vector) vector {
		return func(a, b vector) vector { return w.apply(op, a, b) }
	}
	for _, binary := range []struct {
		name  string
		apply func(a, b vector) vector
	}{
		{"Add", inOrder(add)},
		{"Subtract", inOrder(subtract)},
		{"SubtractFrom", func(a, b vector) vector { return w.apply(subtract, b, a) }},
		{"Multiply", inOrder(multiply)},
		{"Divide", inOrder(divide)},
		{"DivideInto", func(a, b vector) vector { return w.apply(divide, b, a) }},
		{"Larger", inOrder(larger)},
		{"Second", func(_, b vector) vector { return b }},
	} {
		apply := func(g grid, b vector) { w.store(g.at(g.y, floatBytes), binary.apply(w.floatsAt(g, g.a), b)) }
		w.routine("byElement["+binary.name+"]", gridSignature)
		w.loop(nil, func(g grid) { apply(g, w.floatsAt(g, g.b)) }, nil)

		w.routine("byRow["+binary.name+"]", gridSignature)
		var b vector
		w.loop(func(g grid) { b = w.broadcast(at(g.b, 0), float32Type) }, func(g grid) { apply(g, b) }, nil)
	}
}

func (w writer) unaryOperations() {
	for _, unary := range []struct {
		name string
		// prepare loads constants, and returns the function.
		prepare func() func(x vector) vector
	}{
		{"Exp", w.exp},
		{"Sigmoid", w.sigmoid},
		{"Tanh", w.tanh},
		{"Sqrt", func() func(vector) vector { return func(x vector) vector { return w.call(squareRoot, x) } }},
	} {
		w.routine("unary["+unary.name+"]", gridSignature)
		apply := unary.prepare()
		w.loop(nil, func(g grid) { w.store(g.at(g.y, floatBytes), apply(w.floatsAt(g, g.a))) }, nil)
	}
}

// splitExp prepares to write x, clamped, as n·ln 2 + r. That gives 2ⁿ⁻¹ and eʳ - 1.
// Halving the power lets n reach 128, and makes the result 0 at n = -126, so that no subnormal number slows later work.
func (w writer) splitExp(lowest, highest float64) func(x vector) (halfPower, rest vector) {
	// The first part of ln 2 is short enough for its product with n to be exact.
	const shortLn2 = 355.0 / 512
	// Adding this rounds to a whole number, and leaves the exponent of 2ⁿ⁻¹ in the lowest bits.
	const rounder = 3<<22 + 126
	const degree = 7
	low, high := w.filled(bitsOf(lowest)), w.filled(bitsOf(highest))
	return func(x vector) (halfPower, rest vector) {
		x = w.apply(smallerOrNaN, high, w.apply(largerOrNaN, low, x))
		rounded := w.copy(w.number(rounder))
		w.addProduct(rounded, x, w.number(math.Log2E))
		n := w.apply(subtract, rounded, w.number(rounder))
		halfPower = w.shift(left, rounded, 23)
		w.subtractProduct(x, n, w.number(shortLn2))
		w.subtractProduct(x, n, w.number(math.Ln2-shortLn2))
		// Taylor's series, by Horner's rule. The factorial of k is Γ(k + 1).
		series := w.copy(w.number(1 / math.Gamma(degree+1)))
		for k := degree - 1.0; k >= 1; k-- {
			series = w.multiplyAdd(series, x, w.number(1/math.Gamma(k+1)))
		}
		return halfPower, w.apply(multiply, x, series)
	}
}

func (w writer) exp() func(x vector) vector {
	split := w.splitExp(-87.3, 89)
	return func(x vector) vector {
		halfPower, rest := split(x)
		half := w.multiplyAdd(rest, halfPower, halfPower)
		return w.apply(add, half, half)
	}
}

func (w writer) sigmoid() func(x vector) vector {
	exp, one := w.exp(), w.filled(bitsOf(1))
	return func(x vector) vector {
		return w.apply(divide, one, w.apply(add, exp(w.apply(multiply, x, w.number(-1))), one))
	}
}

// tanh is m / (m + 2) for m = e²ˣ - 1, which keeps its precision near 0.
func (w writer) tanh() func(x vector) vector {
	split := w.splitExp(-40, 40)
	return func(x vector) vector {
		halfPower, rest := split(w.apply(add, x, x))
		power := w.apply(add, halfPower, halfPower)
		m := w.multiplyAdd(rest, power, w.apply(subtract, power, w.number(1)))
		return w.apply(divide, m, w.apply(add, m, w.number(2)))
	}
}

// reductions combine each row of a with the number in y.
func (w writer) reductions() {
	for _, reduction := range []struct {
		name  string
		start float64
		op    operation
	}{{"sum", 0, add}, {"largest", math.Inf(-1), largerOrNaN}} {
		w.routine(reduction.name, gridSignature)
		var total vector
		w.loop(
			func(grid) { total = w.copy(w.number(reduction.start)) },
			func(g grid) { w.accumulate(reduction.op, total, w.floatsAt(g, g.a)) },
			func(g grid) { w.foldInto(at(g.y, 0), total, reduction.op) })
	}
}
