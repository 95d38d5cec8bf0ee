package main

// eachRow visits a grid's column in some rows, which start at a pointer and lie stride bytes apart.
func (w writer) eachRow(g grid, start, stride general, count int, visit func(row int, place address)) {
	pointer := w.copyOf(start)
	for row := range count {
		visit(row, g.at(pointer, floatBytes))
		w.addTo(pointer, stride)
	}
}

// rotate applies Hadamard's transform to eight rows of y, which lie bStride apart.
func (w writer) rotate() {
	const side = 8
	w.routine("rotate", gridSignature)
	step := w.argument("bStride")
	w.loop(nil, func(g grid) {
		var rows [side]vector
		w.eachRow(g, g.y, step, side, func(row int, place address) { rows[row] = w.load(place, float32Type) })
		for distance := 1; distance < side; distance *= 2 {
			for row := range side {
				if row&distance == 0 {
					upper, lower := rows[row], rows[row+distance]
					rows[row], rows[row+distance] = w.apply(add, upper, lower), w.apply(subtract, upper, lower)
				}
			}
		}
		w.eachRow(g, g.y, step, side, func(row int, place address) { w.store(place, rows[row]) })
	}, nil)
}

// levelRoutines round some rows of a, times b, and pack them into one row of words. Each row of y takes aStride of a.
func (w writer) levelRoutines() {
	for position, name := range []string{"InPairs", "InQuads"} {
		w.routine("toLevels["+name+"]", gridSignature)
		count := 2 << position
		bits := 32 / count
		step := w.argument("aStride")
		for range position + 1 {
			w.halve(step)
		}
		w.loop(nil, func(g grid) {
			factor := w.floatsAt(g, g.b)
			var word vector
			w.eachRow(g, g.a, step, count, func(row int, place address) {
				level := w.call(toNearestInteger, w.apply(multiply, w.load(place, float32Type), factor))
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
}
