// Package product multiplies many rows by a matrix. It copies a panel of that at a time into cache, as float32 and in
// the order that it is read, so the matrix may have any strides and a 16-bit dtype.
package product

import (
	"iter"

	"executorch_go/internal/kernels"
	"executorch_go/internal/parallel"
	"executorch_go/internal/vector"
)

// Name is the kernel's name at the border.
const Name = "panels"

const (
	// A panel is depthAtOnce rows of up to mostStrips strips, each as wide as a tile of a product.
	depthAtOnce, stripColumns, mostStrips = 256, 64, 4
	// rowsAtOnce rows of the left factor pass over a panel together, and a task has up to mostRows.
	rowsAtOnce, mostRows = 24, 528
	// fewestTasks keeps some threads busy even with a small result.
	fewestTasks = 6
)

// Kernel takes two matrices, and gives their product.
type Kernel struct{}

// Effort implements kernels.Kernel.
func (*Kernel) Effort(shapes [][]int64) kernels.Effort {
	return kernels.Effort{
		Operations:  2 * float64(shapes[0][0]) * float64(shapes[1][0]) * float64(shapes[1][1]),
		ThreadBytes: 4 * (depthAtOnce + mostRows) * stripColumns * mostStrips,
	}
}

func divideUp(a, b int) int { return (a + b - 1) / b }

// Run implements kernels.Kernel.
func (*Kernel) Run(tensors []kernels.Tensor, team parallel.Team) error {
	x, w, y := tensors[0], tensors[1], tensors[2]
	rows, depth, width := x.Size(-2), x.Size(-1), w.Size(-1)
	extents := []vector.Extent{{Rows: rows, Columns: depth}, {Rows: depth, Columns: width}, {Rows: rows, Columns: width}}
	for position, e := range extents {
		if !tensors[position].HasMatrices(1, e) || !vector.Converts(tensors[position].DType) {
			return kernels.ErrMisfit
		}
	}
	strips := divideUp(width, stripColumns)
	across := divideUp(strips, mostStrips)
	down := max(divideUp(rows, mostRows), min(divideUp(fewestTasks, across), divideUp(rows, mostRows/4)))
	taskRows := divideUp(divideUp(rows, down), rowsAtOnce) * rowsAtOnce

	return parallel.Share(team, across*down, func(own iter.Seq[int]) {
		space := vector.NewSpace()
		defer space.Release()
		t := task{space: space, depth: depth, left: space.Rows(rowsAtOnce, depthAtOnce)}
		for strip := range mostStrips {
			t.panel[strip] = space.Rows(depthAtOnce, stripColumns)
		}
		// A stride that is no power of two spreads the rows over the cache.
		t.sums = space.Rows(taskRows, mostStrips*stripColumns+vector.Lanes)
		for number := range own {
			row, part := number%down*taskRows, number/down
			column, end := part*strips/across*stripColumns, min((part+1)*strips/across*stripColumns, width)
			if row < rows {
				e := vector.Extent{Rows: min(taskRows, rows-row), Columns: end - column}
				t.run(x.Matrix(0).From(row, 0), w.Matrix(0).From(0, column), y.Matrix(0).From(row, column), e)
			}
		}
	})
}

type task struct {
	space      *vector.Space
	depth      int
	left, sums vector.Rows
	panel      [mostStrips]vector.Rows
}

// run sets an extent of y.
func (t *task) run(x, w, y vector.Stored, e vector.Extent) {
	// Whole vectors must not reach another task's columns.
	if sums, isUsable := y.InPlace(e); isUsable && e.Columns%vector.Lanes == 0 {
		t.multiply(x, w, sums, e)
		return
	}
	t.multiply(x, w, t.sums, e)
	t.space.Store(y, t.sums, e)
}

func (t *task) multiply(x, w vector.Stored, sums vector.Rows, e vector.Extent) {
	strips := divideUp(e.Columns, stripColumns)
	columnsOf := func(strip int) int { return min(stripColumns, e.Columns-strip*stripColumns) }
	multiply := vector.Product
	evenDepth := vector.Padded(divideUp(t.depth, divideUp(t.depth, depthAtOnce)))
	for k := 0; k < t.depth; k += evenDepth {
		depth := min(evenDepth, t.depth-k)
		for strip := range strips {
			t.space.Load(t.panel[strip], w.From(k, strip*stripColumns), vector.Extent{Rows: depth, Columns: columnsOf(strip)})
		}
		for row := 0; row < e.Rows; row += rowsAtOnce {
			part := vector.Extent{Rows: min(rowsAtOnce, e.Rows-row), Columns: depth}
			left, isUsable := x.From(row, k).InPlace(part)
			if !isUsable {
				left = t.left
				t.space.Load(left, x.From(row, k), part)
			}
			for strip := range strips {
				tile := vector.Extent{Rows: part.Rows, Columns: columnsOf(strip)}
				multiply(sums.From(row, strip*stripColumns), left.Factor(), t.panel[strip], tile, depth)
			}
		}
		multiply = vector.AddProduct
	}
}
