package product

import (
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
)

const (
	// A panel is depthAtOnce rows of up to mostStrips strips, each as wide as a tile of a product.
	depthAtOnce, stripColumns, mostStrips = 256, 64, 4
	panelColumns                          = mostStrips * stripColumns
	// rowsAtOnce rows of x pass over a panel together, and a task has up to mostRows.
	rowsAtOnce, mostRows = 24, 1056

	gemmThreadBytes = 4 * (depthAtOnce + mostRows) * panelColumns
)

func (p *product) gemm() error {
	return p.shareParts(vector.Extent{Rows: mostRows, Columns: panelColumns}, (*worker).gemmTask)
}

// shareParts runs a task for each part of y, of up to some extent. Larger parts load their factors less often, so they
// are made smaller only until all threads have about the same work.
func (p *product) shareParts(most vector.Extent, run func(*worker, vector.Part)) error {
	const tasksToEvenOut = 8
	blocks, strips := generic.DivideUp(p.rows, rowsAtOnce), generic.DivideUp(p.width, stripColumns)
	down, across := generic.DivideUp(p.rows, most.Rows), generic.DivideUp(p.width, most.Columns)
	isEven := func() bool {
		tasks := down * across
		hasEqualParts := strips%across == 0 || down%p.team.Size == 0 || tasks >= 4*p.team.Size
		return tasks%p.team.Size == 0 && hasEqualParts || tasks >= tasksToEvenOut*p.team.Size
	}
	for !isEven() && (down < blocks || across < strips) {
		if down < blocks && (p.rows/down >= p.width/across || across == strips) {
			down++
		} else {
			across++
		}
	}

	room := vector.Extent{Rows: generic.DivideUp(blocks, down) * rowsAtOnce, Columns: generic.DivideUp(strips, across) * stripColumns}
	return p.share(across*down, room, func(w *worker, task int) {
		panel, band := task/down, task%down
		first, end := panel*strips/across*stripColumns, (panel+1)*strips/across*stripColumns
		part := p.columns(first, end-first)
		part.Row = band * blocks / down * rowsAtOnce
		part.Rows = min((band+1)*blocks/down*rowsAtOnce, p.rows) - part.Row
		run(w, part)
	})
}

func (w *worker) gemmTask(part vector.Part) {
	sums, isInPlace := w.y.From(part.Row, part.Column).InPlace(part.Extent)
	// Whole vectors must not reach another task's columns.
	if isInPlace && part.Columns%vector.Lanes == 0 && w.bias == nil {
		w.multiplyByPanels(sums, part, 0)
		return
	}
	w.multiplyByPanels(w.sums, part, 0)
	w.finish(w.sums, part)
}

// multiplyByPanels sets the sums of a part of y, up to a panel wide. If they have the terms before firstK, it adds the rest.
func (w *worker) multiplyByPanels(sums vector.Rows, part vector.Part, firstK int) {
	strips := generic.DivideUp(part.Columns, stripColumns)
	columnsOf := func(strip int) int { return min(stripColumns, part.Columns-strip*stripColumns) }
	evenDepth := vector.InBlocks(generic.DivideUp(w.depth, generic.DivideUp(w.depth, depthAtOnce)))
	for k := firstK; k < w.depth; k += evenDepth {
		depth := min(evenDepth, w.depth-k)
		for strip := range strips {
			w.weight.loadPanel(w.space, w.panel[strip], k, part.Column+strip*stripColumns, vector.Extent{Rows: depth, Columns: columnsOf(strip)})
		}
		multiply := vector.AddProduct
		if k == 0 {
			multiply = vector.Product
		}
		for row := 0; row < part.Rows; row += rowsAtOnce {
			block := vector.Extent{Rows: min(rowsAtOnce, part.Rows-row), Columns: depth}
			left := w.blockOfX(part.Row+row, k, block)
			for strip := range strips {
				tile := vector.Extent{Rows: block.Rows, Columns: columnsOf(strip)}
				multiply(sums.From(row, strip*stripColumns), left.Factor(), w.panel[strip], tile, depth)
			}
		}
	}
}

func (w *worker) blockOfX(row, k int, e vector.Extent) vector.Rows {
	if block, isInPlace := w.x.From(row, k).InPlace(e); isInPlace {
		return block
	}
	w.space.Load(w.staged, w.x.From(row, k), e)
	return w.staged
}

// pairGEMM reads x in place, and so needs no pass over it for each panel.
func (p *product) pairGEMM() error {
	x, isUsable := p.x.AsPairs(p.depth)
	if !isUsable {
		return p.gemm()
	}
	// The last of a worker's panels holds the elements of the next one before they are paired.
	const strips = mostStrips - 1
	return p.shareParts(vector.Extent{Rows: mostRows, Columns: strips * stripColumns}, func(w *worker, part vector.Part) {
		count := generic.DivideUp(part.Columns, stripColumns)
		columnsOf := func(strip int) int { return min(stripColumns, part.Columns-strip*stripColumns) }
		evenDepth := vector.InBlocks(generic.DivideUp(p.depth, generic.DivideUp(p.depth, 2*depthAtOnce)))
		for k := 0; k < p.depth; k += evenDepth {
			depth := min(evenDepth, p.depth-k)
			for strip := range count {
				for done := 0; done < depth; done += depthAtOnce {
					e := vector.Extent{Rows: min(depthAtOnce, depth-done), Columns: columnsOf(strip)}
					p.weight.loadPanel(w.space, w.panel[strips], k+done, part.Column+strip*stripColumns, e)
					vector.BFloat16Pairs.Down(w.panel[strip].From(done/2, 0), w.panel[strips], e)
				}
			}
			multiply := vector.BFloat16Pairs.AddProduct
			if k == 0 {
				multiply = vector.BFloat16Pairs.Product
			}
			for row := 0; row < part.Rows; row += rowsAtOnce {
				for strip := range count {
					tile := vector.Extent{Rows: min(rowsAtOnce, part.Rows-row), Columns: columnsOf(strip)}
					multiply(w.sums.From(row, strip*stripColumns), x.From(part.Row+row, k/2).Factor(), w.panel[strip], tile, depth/2)
				}
			}
		}
		w.finish(w.sums, part)
	})
}
