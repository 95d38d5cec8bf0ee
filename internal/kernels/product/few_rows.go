package product

import (
	"iter"

	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
	"executorch_go/internal/system/parallel"
)

// fewRows is the most for which reading a packed matrix costs more than multiplying by it.
const fewRows = 16

// widened is all of x, padded with zeros to whole blocks.
func (f factors) widened(space *vector.Space) vector.Rows {
	// A stride that is no power of two spreads the rows over the cache.
	x := space.Zeros(vector.DotRows(f.rows), vector.InBlocks(f.depth)+vector.Lanes)
	space.Load(x, f.x, vector.Extent{Rows: f.rows, Columns: f.depth})
	// Loading may write anything into the padding.
	for row := range f.rows {
		clear(x.From(row, 0).Data[f.depth:x.Stride])
	}
	return x
}

// eachStrip shares out the result's columns. add is given zeros, to add a strip's results to.
func (f factors) eachStrip(team parallel.Team, columns int, newAdder func(*vector.Space) func(sums vector.Rows, first, count int)) error {
	return parallel.Share(team, generic.DivideUp(f.width, columns), func(own iter.Seq[int]) {
		space := vector.NewSpace()
		defer space.Release()
		sums, add := space.Rows(vector.DotRows(f.rows), columns), newAdder(space)
		for task := range own {
			first := task * columns
			count := min(columns, f.width-first)
			clear(sums.Data)
			add(sums, first, count)
			space.Store(f.y.From(0, first), sums, vector.Extent{Rows: f.rows, Columns: count})
		}
	})
}

// inDots multiplies by the transpose of a matrix, whose elements never leave the registers.
func (f factors) inDots(m *vector.Packed, team parallel.Team) error {
	// This many numbers of x stay in the first cache while a task's rows pass over them.
	const cachedOfX, taskRows, ahead = 4096, 64, 4
	shared := vector.NewSpace()
	defer shared.Release()
	x := f.widened(shared)
	depth := vector.InBlocks(generic.DivideUp(f.depth, generic.DivideUp(f.depth*min(f.rows, 4), cachedOfX)))
	return f.eachStrip(team, taskRows, func(space *vector.Space) func(vector.Rows, int, int) {
		return func(sums vector.Rows, first, count int) {
			for k := 0; k < f.depth; k += depth {
				e := vector.Extent{Rows: count, Columns: min(depth, f.depth-k)}
				space.AddDots(sums, x.From(0, k), f.rows, m, vector.Part{Row: first, Column: k, Extent: e, Ahead: ahead})
			}
		}
	})
}

// inSweeps multiplies by a matrix as it is stored, and expands a block at a time into the first cache.
func (f factors) inSweeps(m *vector.Packed, team parallel.Team) error {
	shared := vector.NewSpace()
	defer shared.Release()
	x := f.widened(shared)
	return f.eachStrip(team, expandedColumns, func(space *vector.Space) func(vector.Rows, int, int) {
		block := space.Rows(expandedRows, expandedColumns)
		return func(sums vector.Rows, first, count int) {
			for k := 0; k < f.depth; k += expandedRows {
				e := vector.Extent{Rows: min(expandedRows, f.depth-k), Columns: count}
				space.Expand(block, m, vector.Part{Row: k, Column: first, Extent: e, Ahead: rowsAhead})
				vector.AddProduct(sums, x.From(0, k).Factor(), block, vector.Extent{Rows: f.rows, Columns: count}, e.Rows)
			}
		}
	})
}
