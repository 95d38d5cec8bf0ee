package product

import (
	"math"
	"slices"

	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
)

// denseWeight is a matrix of floats.
type denseWeight struct{ vector.Stored }

func (d denseWeight) loadPanel(space *vector.Space, panel vector.Rows, k, column int, e vector.Extent) {
	space.Load(panel, d.From(k, column), e)
}

// gemv leaves to panels the edges that fill no tile, and a weight that is contiguous in neither direction.
func (d denseWeight) gemv(p *product) error {
	switch {
	case d.Step == 1:
		return p.denseAxpys(d.Stored)
	case d.Stride == 1:
		return p.denseDots(d.Transposed())
	default:
		return p.gemm()
	}
}

// A few rows of the weight, dotDepth long, stay in the first cache while dotTiles tiles of x pass from the second.
const dotDepth, dotTiles = 1024, 12

// denseDots computes x·storedᵀ.
func (p *product) denseDots(stored vector.Stored) error {
	shared := vector.NewSharedSpace()
	defer shared.Release()
	depth := vector.DotDepth(p.depth)
	tiles := shared.TilesForDots(p.x, vector.Extent{Rows: p.rows, Columns: depth})

	tasks := generic.DivideUp(p.width, stripColumns)
	return p.share(tasks, vector.Extent{Rows: p.rows, Columns: stripColumns}, func(w *worker, task int) {
		part := p.columns(task*stripColumns, stripColumns)
		whole := part.Columns / vector.DotColumns * vector.DotColumns
		clear(w.sums.Data)
		for k := 0; k < depth; k += dotDepth {
			for group := range slices.Chunk(tiles, dotTiles) {
				addDots(w.sums, group, k, stored.From(part.Column, k), vector.Extent{Rows: whole, Columns: min(dotDepth, depth-k)})
			}
		}
		w.multiplyByPanels(w.sums, p.columns(part.Column, whole), depth)
		if whole < part.Columns {
			w.multiplyByPanels(w.sums.From(0, whole), p.columns(part.Column+whole, part.Columns-whole), 0)
		}
		w.finish(w.sums, part)
	})
}

// addDots goes down a block of the weight. At its last rows, it prefetches the top of the block to its right.
func addDots(sums vector.Rows, tiles []vector.RowTile, k int, block vector.Stored, e vector.Extent) {
	for row := 0; row < e.Rows; row += vector.DotColumns {
		ahead := vector.DotColumns * block.Stride
		if row+vector.DotColumns == e.Rows {
			ahead = dotDepth - row*block.Stride
		}
		vector.AddDots(sums.From(0, row), tiles, k, block.From(row, 0), e.Columns, ahead)
	}
}

// axpyBlocks sizes the tasks of x·w.
type axpyBlocks struct {
	// A routine takes depth rows of the weight. A task has some of its columns, and some tiles of x.
	depth, columns, tiles int
	// slab rows of the weight go into one partial sum.
	slab int
}

var (
	// With the fewest rows, long runs of each row of the weight are read, and threads take slabs of the depth.
	longBlocks = axpyBlocks{depth: 16, columns: 4096, tiles: 12, slab: 512}
	deepBlocks = axpyBlocks{depth: 64, columns: 512, tiles: 24, slab: math.MaxInt32}
)

const mostRowsInLongBlocks, mostSlabs = 24, 16

// denseAxpys computes x·stored.
func (p *product) denseAxpys(stored vector.Stored) error {
	blocks := deepBlocks
	if p.rows <= mostRowsInLongBlocks {
		blocks = longBlocks
	}
	slabDepth := max(blocks.slab, generic.DivideUp(p.depth, mostSlabs))
	whole := p.width / vector.AxpyColumns() * vector.AxpyColumns()
	slabs, strips := generic.DivideUp(p.depth, slabDepth), generic.DivideUp(whole, blocks.columns)

	shared := vector.NewSharedSpace()
	defer shared.Release()
	tiles := shared.TilesForAxpys(p.x, vector.Extent{Rows: p.rows, Columns: p.depth})
	groups := slices.Collect(slices.Chunk(tiles, blocks.tiles))
	partial := shared.Zeros(slabs*p.rows, p.width)

	err := p.share(slabs*strips*len(groups), vector.Extent{}, func(_ *worker, task int) {
		group, strip, slab := groups[task%len(groups)], task/len(groups)%strips, task/len(groups)/strips
		column, end := strip*blocks.columns, min((slab+1)*slabDepth, p.depth)
		for k := slab * slabDepth; k < end; k += blocks.depth {
			block := vector.Extent{Rows: min(blocks.depth, end-k), Columns: min(blocks.columns, whole-column)}
			vector.AddAxpys(partial.From(slab*p.rows, column), group, k, stored.From(k, column), block)
		}
	})
	if err != nil {
		return err
	}
	return p.finishSlabs(partial, slabs, whole)
}

// finishSlabs adds up partial sums, which lie one below the other and cover the whole tiles.
func (p *product) finishSlabs(partial vector.Rows, slabs, whole int) error {
	return p.share(generic.DivideUp(p.width, panelColumns), vector.Extent{}, func(w *worker, task int) {
		part := p.columns(task*panelColumns, panelColumns)
		sums := partial.From(0, part.Column)
		for slab := 1; slab < slabs; slab++ {
			vector.Add.ByElement(sums, sums, sums.From(slab*p.rows, 0), part.Extent)
		}
		if part.Column+part.Columns > whole {
			w.multiplyByPanels(partial.From(0, whole), p.columns(whole, p.width-whole), 0)
		}
		w.finish(sums, part)
	})
}
