package vector

import (
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
)

// A GEMV routine multiplies a few rows by a matrix that it reads in place, and whose Step is 1. For x·wᵀ each result
// is a dot product of two rows. For x·w each row of w is scaled and added to the results, as by BLAS's axpy.

// DotColumns is how many rows of w, and so columns of the result, AddDots takes.
const DotColumns = 4

const axpyVectors = 4

// DotDepth is the part of a depth that AddDots can take.
func DotDepth(depth int) int { return depth / active.lanes * active.lanes }

// AxpyColumns is the width of one of the tiles that AddAxpys takes.
func AxpyColumns() int { return axpyVectors * active.lanes }

// RowTile is the rows of x that one routine covers, interleaved in the order that it reads them.
type RowTile struct {
	first, rows int
	interleaved Rows
}

// TilesForDots splits an extent of x, whose columns are a DotDepth.
func (s *Space) TilesForDots(x Stored, e Extent) []RowTile { return s.interleave(x, e, active.lanes) }

// TilesForAxpys splits an extent of x.
func (s *Space) TilesForAxpys(x Stored, e Extent) []RowTile { return s.interleave(x, e, 1) }

// interleave makes tiles of nearly equal height, whose rows take turns in runs of some length.
func (s *Space) interleave(x Stored, e Extent, run int) []RowTile {
	if e.Columns == 0 {
		return nil
	}
	tiles := make([]RowTile, generic.DivideUp(e.Rows, active.gemvRows))
	widened := s.Rows(1, e.Columns)
	for number := range tiles {
		first, end := number*e.Rows/len(tiles), (number+1)*e.Rows/len(tiles)
		tile := RowTile{first: first, rows: end - first, interleaved: s.Rows(1, (end-first)*e.Columns)}
		for row := range tile.rows {
			s.Load(widened, x.From(first+row, 0), Extent{Rows: 1, Columns: e.Columns})
			spread(tile.interleaved.Data[row*run:], widened.Data[:e.Columns], run, tile.rows*run)
		}
		tiles[number] = tile
	}
	return tiles
}

// spread copies runs of numbers to places that are a step apart.
func spread(to, from []float32, run, step int) {
	if run == 1 {
		for k, value := range from {
			to[k*step] = value
		}
		return
	}
	for k := range len(from) / run {
		copy(to[k*step:], from[k*run:][:run])
	}
}

func (t RowTile) start(k, depth int) *byte {
	return t.interleaved.From(0, k*t.rows).start(1, depth*t.rows)
}

// AddDots adds to y the products of tiles of x, from column k on, with the first DotColumns rows of w.
// The tiles share out prefetching as many rows, which start some elements ahead.
func AddDots(y Rows, tiles []RowTile, k int, w Stored, depth, ahead int) {
	routines, size := active.floats[w.DType].dot, int(w.DType.Size())
	start, stride := w.start(DotColumns, depth), w.Stride*size
	next := system.AddressOf(w.Data) + uintptr(ahead*size)
	rowAhead := func(row int) uintptr { return next + uintptr(min(row, DotColumns-1)*stride) }
	for number, tile := range tiles {
		a, b := rowAhead(2*number), rowAhead(2*number+1)
		if len(tiles) >= DotColumns {
			a, b = rowAhead(number), rowAhead(number)
		}
		sums := y.From(tile.first, 0).start(tile.rows, DotColumns)
		routines[tile.rows-1](tile.start(k, depth), start, stride, depth/active.lanes, sums, y.Stride*floatBytes, a, b)
	}
}

// AddAxpys adds to y the products of tiles of x, from column k on, with an extent of w whose columns are a multiple
// of AxpyColumns. It prefetches the block below that.
func AddAxpys(y Rows, tiles []RowTile, k int, w Stored, e Extent) {
	routines, stride := active.floats[w.DType].axpy, w.Stride*int(w.DType.Size())
	width := AxpyColumns()
	add := func(tile RowTile, first, end, ahead int) {
		if columns := (end - first) * width; columns > 0 {
			start, sums := w.From(0, first*width).start(e.Rows, columns), y.From(tile.first, first*width).start(tile.rows, columns)
			routines[tile.rows-1](tile.start(k, e.Rows), start, stride, e.Rows, sums, y.Stride*floatBytes, end-first, ahead)
		}
	}
	count := e.Columns / width
	for number, tile := range tiles {
		// Each tile of x prefetches its own share of the columns, so that memory is busy all the time.
		from, to := number*count/len(tiles), (number+1)*count/len(tiles)
		add(tile, 0, from, 0)
		add(tile, from, to, e.Rows*stride)
		add(tile, to, count, 0)
	}
}
