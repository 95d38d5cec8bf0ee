package product

import (
	"iter"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
	"executorch_go/internal/system/parallel"
)

// ExpansionName is the name of Expansion at the border.
const ExpansionName = "expansion"

// Expansion takes a packed matrix, and gives its elements: a panel for ATen to multiply by.
type Expansion struct{ Packing }

// Run implements kernels.Runner.
func (x *Expansion) Run(tensors []kernels.Tensor, team parallel.Team) error {
	y := tensors[len(tensors)-1]
	rows, columns := y.Size(-2), y.Size(-1)
	m := x.matrix(tensors[:len(tensors)-1], vector.Extent{Rows: rows, Columns: columns})
	if m == nil || !isMatrix(y, rows, columns) {
		return kernels.ErrMisfit
	}
	return parallel.Share(team, generic.DivideUp(rows, expandedRows), func(own iter.Seq[int]) {
		space := vector.NewSpace()
		defer space.Release()
		block := space.Rows(expandedRows, expandedColumns)
		for task := range own {
			part := vector.Part{Row: task * expandedRows, Ahead: expandedRows}
			for ; part.Column < columns; part.Column += expandedColumns {
				part.Extent = vector.Extent{Rows: min(expandedRows, rows-part.Row), Columns: min(expandedColumns, columns-part.Column)}
				space.Expand(block, m, part)
				space.Store(y.Matrix(0).From(part.Row, part.Column), block, part.Extent)
			}
		}
	})
}
