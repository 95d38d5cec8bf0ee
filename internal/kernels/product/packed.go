package product

import (
	"iter"

	"executorch_go/internal/format/packed"
	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
	"executorch_go/internal/system/parallel"
	"executorch_go/matmul"
	"executorch_go/tensor"
)

// The names at the border of the kernels that read a packed matrix.
const (
	PackedName    = "packed_product"
	ExpansionName = "expansion"
)

// Packing says how levels are stored. A kernel's first tensors are the levels, the scales and any zeros.
type Packing struct {
	Bits  int `json:"bits"`
	Group int `json:"group"`
}

// matrix fails unless the routines take those tensors, for a matrix of some extent.
func (p Packing) matrix(tensors []kernels.Tensor, e vector.Extent) (m *vector.Packed, isUsable bool) {
	encoding := packed.Encoding{Bits: p.Bits, Rows: e.Rows, Columns: e.Columns, Group: p.Group}
	isInBlocks := p.Group >= e.Columns || p.Group%packed.Block == 0
	if !vector.Available() || !isInBlocks || e.Rows == 0 || e.Columns == 0 {
		return nil, false
	}
	levels, scales := tensors[0], tensors[1]
	groups := vector.Extent{Rows: e.Rows, Columns: encoding.Groups()}
	if !levels.HasMatrices(1, vector.Extent{Rows: e.Rows, Columns: encoding.LevelBytes()}) || levels.DType != tensor.Int8 ||
		levels.Stride(-1) != 1 || !scales.HasMatrices(1, groups) || !vector.Converts(scales.DType) {
		return nil, false
	}
	m = &vector.Packed{Levels: levels.Matrix(0), Scales: scales.Matrix(0), Zeros: vector.NoZeros, Bits: p.Bits, Group: p.Group}
	for _, zeros := range tensors[2:] {
		if !zeros.HasMatrices(1, groups) || zeros.DType != tensor.Float32 || p.Bits != 8 {
			return nil, false
		}
		m.Zeros = zeros.Matrix(0)
	}
	return m, true
}

// Packed takes a packed matrix and then x, and gives the product of x with the matrix or its transpose.
type Packed struct {
	Packing
	Transposed bool `json:"transposed"`
}

// Run implements kernels.Runner. It leaves many rows to a processor's own 16-bit arithmetic, where it has that.
func (p *Packed) Run(tensors []kernels.Tensor, team parallel.Team) error {
	x, y := tensors[len(tensors)-2], tensors[len(tensors)-1]
	f := factors{rows: x.Size(-2), depth: x.Size(-1), width: y.Size(-1)}
	stored := vector.Extent{Rows: f.depth, Columns: f.width}
	if p.Transposed {
		stored = vector.Extent{Rows: f.width, Columns: f.depth}
	}
	m, isUsable := p.matrix(tensors[:len(tensors)-2], stored)
	if !isUsable || !f.take(x, y) || f.rows > fewRows && hasFasterArithmetic(x.DType) {
		return kernels.ErrMisfit
	}
	switch {
	case f.rows <= fewRows && p.Transposed:
		return f.inDots(m, team)
	case f.rows <= fewRows:
		return f.inSweeps(m, team)
	case p.Transposed:
		return f.inPanels(team, func(space *vector.Space, panel vector.Rows, k, column int, e vector.Extent) {
			turned := vector.Extent{Rows: e.Columns, Columns: e.Rows}
			space.ExpandTransposed(panel, m, vector.Part{Row: column, Column: k, Extent: turned, Ahead: stripColumns})
		})
	default:
		return f.inPanels(team, func(space *vector.Space, panel vector.Rows, k, column int, e vector.Extent) {
			space.Expand(panel, m, vector.Part{Row: k, Column: column, Extent: e, Ahead: rowsAhead})
		})
	}
}

func hasFasterArithmetic(dtype tensor.DType) bool {
	const large = 4096
	return dtype != tensor.Float32 && matmul.Choose(dtype, large, large, large, false) != matmul.Ours
}

// Expansion takes a packed matrix, and gives its elements.
type Expansion struct{ Packing }

// A block of the matrix is expanded into the first cache, and stored from there.
const expandedRows, expandedColumns, rowsAhead = 16, 256, 16

// Run implements kernels.Runner.
func (x *Expansion) Run(tensors []kernels.Tensor, team parallel.Team) error {
	y := tensors[len(tensors)-1]
	whole := vector.Extent{Rows: y.Size(-2), Columns: y.Size(-1)}
	m, isUsable := x.matrix(tensors[:len(tensors)-1], whole)
	if !isUsable || !y.HasMatrices(1, whole) || !vector.Converts(y.DType) {
		return kernels.ErrMisfit
	}
	return parallel.Share(team, generic.DivideUp(whole.Rows, expandedRows), func(own iter.Seq[int]) {
		space := vector.NewSpace()
		defer space.Release()
		block := space.Rows(expandedRows, expandedColumns)
		for task := range own {
			part := vector.Part{Row: task * expandedRows, Ahead: rowsAhead}
			for ; part.Column < whole.Columns; part.Column += expandedColumns {
				part.Extent = vector.Extent{Rows: min(expandedRows, whole.Rows-part.Row), Columns: min(expandedColumns, whole.Columns-part.Column)}
				space.Expand(block, m, part)
				space.Store(y.Matrix(0).From(part.Row, part.Column), block, part.Extent)
			}
		}
	})
}
