package main

import "math"

// eachRow visits a grid's column in some rows, which start at a pointer and lie stride bytes apart.
func (w writer) eachRow(g grid, start, stride general, count int, visit func(row int, place address)) {
	pointer := w.copyOf(start)
	for row := range count {
		visit(row, g.at(pointer, floatBytes))
		w.addTo(pointer, stride)
	}
}

// group is the rows of y that are rotated together. They lie bStride apart.
type group [8]vector

// signAndRotate multiplies each row of a group by a number of a, and then rotates them.
func (w writer) signAndRotate() {
	w.routine("signAndRotate", gridSignature)
	step := w.argument("bStride")
	w.loop(nil, func(g grid) {
		var rows group
		w.eachRow(g, g.y, step, len(rows), func(row int, place address) {
			rows[row] = w.apply(multiply, w.load(place, float32Type), w.broadcast(at(g.a, row*floatBytes), float32Type))
		})
		w.rotate(g, step, &rows)
	}, nil)
}

// rotateAndMeasure rotates each group, and raises a row of a to its largest magnitudes.
func (w writer) rotateAndMeasure() {
	w.routine("rotateAndMeasure", gridSignature)
	step := w.argument("bStride")
	w.loop(nil, func(g grid) {
		var rows group
		w.eachRow(g, g.y, step, len(rows), func(row int, place address) { rows[row] = w.load(place, float32Type) })
		w.rotate(g, step, &rows)
		largest := w.floatsAt(g, g.a)
		for _, row := range rows {
			// Magnitudes compare as their bits do, and a NaN's are the highest.
			largest = w.apply(largerInteger, largest, w.apply(and, row, w.constant(math.MaxInt32)))
		}
		w.store(g.at(g.a, floatBytes), largest)
	}, nil)
}

// rotate applies Hadamard's transform to a group, and stores it.
func (w writer) rotate(g grid, step general, rows *group) {
	for distance := 1; distance < len(rows); distance *= 2 {
		for row := range len(rows) {
			if row&distance == 0 {
				upper, lower := rows[row], rows[row+distance]
				rows[row], rows[row+distance] = w.apply(add, upper, lower), w.apply(subtract, upper, lower)
			}
		}
	}
	w.eachRow(g, g.y, step, len(rows), func(row int, place address) { w.store(place, rows[row]) })
}

// rescale sets y to the integers of a plus those of starts, times a scale for each row in b and each column in scales.
func (w writer) rescale(place string, adds bool) {
	w.routine(place, "func(y, a, b, starts, scales *byte, yStride, aStride, bStride, rows, columns int)")
	starts, scales := w.argument("starts"), w.argument("scales")
	var ofRow vector
	w.loop(func(g grid) { ofRow = w.broadcast(at(g.b, 0), float32Type) }, func(g grid) {
		sum := w.call(toFloat, w.apply(addIntegers, w.floatsAt(g, g.a), w.floatsAt(g, starts)))
		sum = w.apply(multiply, w.apply(multiply, sum, w.floatsAt(g, scales)), ofRow)
		if adds {
			sum = w.apply(add, sum, w.floatsAt(g, g.y))
		}
		w.store(g.at(g.y, floatBytes), sum)
	}, nil)
}

// toLevels rounds count rows of a, times b, and packs them into one row of words. Each row of y takes aStride of a.
func (w writer) toLevels(form string, count int, offset uint32) {
	w.routine("toLevels["+form+"]", gridSignature)
	bits := 32 / count
	step := w.argument("aStride")
	for range count / 2 {
		w.halve(step)
	}
	w.loop(nil, func(g grid) {
		factor := w.floatsAt(g, g.b)
		var word vector
		w.eachRow(g, g.a, step, count, func(row int, place address) {
			level := w.call(toNearestInteger, w.apply(multiply, w.load(place, float32Type), factor))
			if offset != 0 {
				level = w.apply(addIntegers, level, w.constant(offset))
			}
			level = w.apply(and, level, w.constant(1<<bits-1))
			if row == 0 {
				word = level
			} else {
				word = w.apply(or, word, w.shift(left, level, row*bits))
			}
		})
		w.store(g.at(g.y, floatBytes), word)
	}, nil)
}
