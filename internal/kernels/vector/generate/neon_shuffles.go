package main

func onHalves(mnemonic string) string { return mnemonic + " v%v.2d, v%v.2d, v%v.2d" }

func (n neon) foldInto(a address, v vector, o operation) {
	total := v.(neonVector)
	for len(total) > 1 {
		total = n.each(neonOperations[o], total[:len(total)/2], total[len(total)/2:])
	}
	byPairs := map[operation]string{add: "faddp", largerOrNaN: "fmaxp"}[o]
	for range 2 {
		total = n.each(onWords(byPairs), total, total)
	}
	n.access("str s%v", n.each(neonOperations[o], total, n.loadPart(a, "s"))[0], a)
}

func (n neon) addAcross(a address, sums []vector) {
	byPairs := onWords("faddp")
	totals := n.each(byPairs, n.each(byPairs, sums[0], sums[1]), n.each(byPairs, sums[2], sums[3]))
	n.store(a, n.apply(add, totals, n.load(a, float32Type)))
}

func (n neon) transposeBlock(to, from, toStride, fromStride general) {
	var rows [transposedSide]neonVector
	for row := range rows {
		rows[row] = n.loadWhole(at(from, 0), transposedSide/neonLanes)
		n.addTo(from, fromStride)
	}
	// That transposes each quarter in its place.
	for distance, form := range []func(string) string{onWords, onHalves} {
		for row := range rows {
			if other := row | 1<<distance; other != row {
				rows[row], rows[other] = n.each(form("trn1"), rows[row], rows[other]), n.each(form("trn2"), rows[row], rows[other])
			}
		}
	}
	for row := range rows {
		n.move("st", at(to, 0), neonVector{rows[row%neonLanes][row/neonLanes], rows[neonLanes+row%neonLanes][row/neonLanes]})
		n.addTo(to, toStride)
	}
}

// interleave gives each column of a row of y and one of b its two words side by side, as SMMLA takes them.
func (w writer) interleave() {
	n := w.machine.(neon)
	w.routine("interleave", gridSignature)
	w.loop(nil, func(g grid) {
		first, second := w.floatsAt(g, g.y), w.floatsAt(g, g.b)
		w.store(g.at(g.y, floatBytes), n.each(onWords("zip1"), first, second))
		w.store(g.at(g.b, floatBytes), n.each(onWords("zip2"), first, second))
	}, nil)
}

// matrixTile is gemm with SMMLA, which multiplies two rows of a by two columns of b, along two words of the depth.
func (w writer) matrixTile(kind string, rows, vectors int) {
	const wordsAtOnce = 2
	n := w.machine.(neon)
	b := w.argument("b")
	depth := w.argument("depth")
	bStride := w.argument("bStride")
	leftRows, pointers := w.leftRows()
	squares := zeros(w, (rows+1)/2, 2*vectors)
	w.halve(depth)

	w.label("step")
	var pairs []vector
	for row := 0; row < rows; row += 2 {
		pair := n.loadPart(leftRows[row], "d")
		if row+1 < rows {
			pair = n.each(onHalves("zip1"), pair, n.loadPart(leftRows[row+1], "d"))
		}
		pairs = append(pairs, pair)
	}
	for half := range wordsAtOnce {
		for number, columns := range w.loadRow(at(b, 0), vectors) {
			for row, pair := range pairs {
				n.onto(squares[row][2*number+half], "smmla v%v.4s, v%v.16b, v%v.16b", pair, columns)
			}
		}
		w.addTo(b, bStride)
	}
	for _, pointer := range pointers {
		w.advance(pointer, wordsAtOnce*floatBytes)
	}
	repeatWhile(w, depth, "step")

	sums := make([][]vector, rows)
	for row := 0; row < rows; row += 2 {
		for number := range vectors {
			first, second := squares[row/2][2*number], squares[row/2][2*number+1]
			sums[row] = append(sums[row], n.each(onHalves("zip1"), first, second))
			if row+1 < rows {
				sums[row+1] = append(sums[row+1], n.each(onHalves("zip2"), first, second))
			}
		}
	}
	w.storeSums(kind, sums)
}
