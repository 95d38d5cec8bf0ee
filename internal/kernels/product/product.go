// Package product multiplies many rows by a matrix. It copies a panel of that at a time into cache, as float32 and in
// the order that it is read, so the matrix may have any strides and a 16-bit dtype, or be packed.
package product

import (
	"iter"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
	"executorch_go/internal/system/parallel"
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

// ThreadBytes is the working memory of each thread.
const ThreadBytes = 4 * (depthAtOnce + mostRows) * stripColumns * mostStrips

// Kernel takes two matrices, and gives their product.
type Kernel struct{}

// Run implements kernels.Runner.
func (*Kernel) Run(tensors []kernels.Tensor, team parallel.Team) error {
	x, w, y := tensors[0], tensors[1], tensors[2]
	f := factors{rows: x.Size(-2), depth: x.Size(-1), width: w.Size(-1)}
	if !f.take(x, y) || !w.HasMatrices(1, vector.Extent{Rows: f.depth, Columns: f.width}) || !vector.Converts(w.DType) {
		return kernels.ErrMisfit
	}
	right := w.Matrix(0)
	return f.inPanels(team, func(space *vector.Space, panel vector.Rows, k, column int, e vector.Extent) {
		space.Load(panel, right.From(k, column), e)
	})
}

// factors is a product y = x·w but for w.
type factors struct {
	x, y               vector.Stored
	rows, depth, width int
}

// take reports whether x and y are as the sizes say.
func (f *factors) take(x, y kernels.Tensor) bool {
	fits := func(t kernels.Tensor, columns int) bool {
		return t.HasMatrices(1, vector.Extent{Rows: f.rows, Columns: columns}) && vector.Converts(t.DType)
	}
	if !fits(x, f.depth) || !fits(y, f.width) {
		return false
	}
	f.x, f.y = x.Matrix(0), y.Matrix(0)
	return true
}

// loadPanel sets a panel to the part of w that starts at row k and a column.
type loadPanel func(space *vector.Space, panel vector.Rows, k, column int, e vector.Extent)

func (f factors) inPanels(team parallel.Team, load loadPanel) error {
	rows, width := f.rows, f.width
	strips := generic.DivideUp(width, stripColumns)
	across := generic.DivideUp(strips, mostStrips)
	down := max(generic.DivideUp(rows, mostRows), min(generic.DivideUp(fewestTasks, across), generic.DivideUp(rows, mostRows/4)))
	taskRows := generic.DivideUp(generic.DivideUp(rows, down), rowsAtOnce) * rowsAtOnce

	return parallel.Share(team, across*down, func(own iter.Seq[int]) {
		space := vector.NewSpace()
		defer space.Release()
		t := task{space: space, load: load, depth: f.depth, left: space.Rows(rowsAtOnce, depthAtOnce)}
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
				t.run(f.x.From(row, 0), column, f.y.From(row, column), e)
			}
		}
	})
}

type task struct {
	space      *vector.Space
	load       loadPanel
	depth      int
	left, sums vector.Rows
	panel      [mostStrips]vector.Rows
}

// run sets an extent of y, for the columns of w from one on.
func (t *task) run(x vector.Stored, column int, y vector.Stored, e vector.Extent) {
	// Whole vectors must not reach another task's columns.
	if sums, isUsable := y.InPlace(e); isUsable && e.Columns%vector.Lanes == 0 {
		t.multiply(x, column, sums, e)
		return
	}
	t.multiply(x, column, t.sums, e)
	t.space.Store(y, t.sums, e)
}

func (t *task) multiply(x vector.Stored, column int, sums vector.Rows, e vector.Extent) {
	strips := generic.DivideUp(e.Columns, stripColumns)
	columnsOf := func(strip int) int { return min(stripColumns, e.Columns-strip*stripColumns) }
	multiply := vector.Product
	evenDepth := vector.InBlocks(generic.DivideUp(t.depth, generic.DivideUp(t.depth, depthAtOnce)))
	for k := 0; k < t.depth; k += evenDepth {
		depth := min(evenDepth, t.depth-k)
		for strip := range strips {
			t.load(t.space, t.panel[strip], k, column+strip*stripColumns, vector.Extent{Rows: depth, Columns: columnsOf(strip)})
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
