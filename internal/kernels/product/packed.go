package product

import (
	"executorch_go/internal/format/packed"
	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
	"executorch_go/tensor"
)

// Packing says how levels are stored. Their matrix is given as the levels, the scales and any zeros.
type Packing struct {
	Bits  int `json:"bits"`
	Group int `json:"group"`
}

// Packed describes a packed weight.
type Packed struct {
	Packing
	// Rows and Columns are as it is stored, and Transposed means that x is multiplied by its transpose.
	Rows       int64 `json:"rows"`
	Columns    int64 `json:"columns"`
	Transposed bool  `json:"transposed"`
	// For ATen, Expansion expands about this many 16-bit elements at a time. PyTorch's kernels need several
	// temporaries for that, so they take fewer by the factor _PORTABLE_SHARE in _engine/kernels/packed.py.
	PanelElements int64 `json:"panel_elements"`
}

func (p *Packed) String() string {
	text := packed.Encoding{Bits: p.Bits, Group: p.Group, Columns: int(p.Columns)}.String()
	if p.Transposed {
		return text + ", transposed"
	}
	return text
}

// WidenPanels gives a deep matrix enough columns in a panel that ATen does not mostly read x.
func (p *Packed) WidenPanels(depth int64) {
	const fewestColumns, mostTimes = 512, 4
	p.PanelElements = min(max(p.PanelElements, fewestColumns*depth), mostTimes*p.PanelElements)
}

func (p *Packed) panelBytes() int64 {
	const mostBytesForAnElement = 16
	return min(2*p.PanelElements, mostBytesForAnElement*p.Rows*p.Columns)
}

// matrix is nil unless the routines take those tensors, for a matrix of some extent.
func (p Packing) matrix(tensors []kernels.Tensor, e vector.Extent) *vector.Packed {
	isInBlocks := p.Group >= e.Columns || p.Group%packed.Block == 0
	if !isInBlocks || e.Rows == 0 || e.Columns == 0 {
		return nil
	}
	encoding := packed.Encoding{Bits: p.Bits, Rows: e.Rows, Columns: e.Columns, Group: p.Group}
	levels, scales := tensors[0], tensors[1]
	areLevels := levels.DType == tensor.Int8 && levels.HasMatrices(1, vector.Extent{Rows: e.Rows, Columns: encoding.LevelBytes()})
	if !areLevels || levels.Stride(-1) != 1 || !isMatrix(scales, e.Rows, encoding.Groups()) {
		return nil
	}
	m := &vector.Packed{Levels: levels.Matrix(0), Scales: scales.Matrix(0), Zeros: vector.NoZeros, Bits: p.Bits, Group: p.Group}
	for _, zeros := range tensors[2:] {
		if !isMatrix(zeros, e.Rows, encoding.Groups()) || zeros.DType != tensor.Float32 || p.Bits != 8 {
			return nil
		}
		m.Zeros = zeros.Matrix(0)
	}
	return m
}

type packedWeight struct {
	*vector.Packed
	isTransposed bool
}

func (p *Packed) weightOf(parts []kernels.Tensor, depth, width int) weight {
	stored := vector.Extent{Rows: depth, Columns: width}
	if p.Transposed {
		stored = vector.Extent{Rows: width, Columns: depth}
	}
	if m := p.matrix(parts, stored); m != nil {
		return packedWeight{Packed: m, isTransposed: p.Transposed}
	}
	return nil
}

// A block of a packed matrix is expanded into the first cache, while that below it is prefetched.
const expandedRows, expandedColumns = 16, 256

func (m packedWeight) loadPanel(space *vector.Space, panel vector.Rows, k, column int, e vector.Extent) {
	if m.isTransposed {
		turned := vector.Extent{Rows: e.Columns, Columns: e.Rows}
		space.ExpandTransposed(panel, m.Packed, vector.Part{Row: column, Column: k, Extent: turned, Ahead: stripColumns})
		return
	}
	space.Expand(panel, m.Packed, vector.Part{Row: k, Column: column, Extent: e, Ahead: expandedRows})
}

func (m packedWeight) gemv(p *product) error {
	shared := vector.NewSharedSpace()
	defer shared.Release()
	x := p.paddedX(shared)
	columns, add := expandedColumns, m.addAxpys
	if m.isTransposed {
		columns, add = stripColumns, m.addDots
	}
	room := vector.Extent{Rows: vector.DotRows(p.rows), Columns: columns}
	return p.share(generic.DivideUp(p.width, columns), room, func(w *worker, task int) {
		part := p.columns(task*columns, columns)
		clear(w.sums.Data)
		add(w, x, part)
		w.finish(w.sums, part)
	})
}

// paddedX is all of x as float32, with zeros up to whole blocks.
func (p *product) paddedX(space *vector.Space) vector.Rows {
	// A stride that is no power of two spreads the rows over the cache.
	x := space.Zeros(vector.DotRows(p.rows), vector.InBlocks(p.depth)+vector.Lanes)
	space.Load(x, p.x, vector.Extent{Rows: p.rows, Columns: p.depth})
	// Loading may write anything into the padding.
	for row := range p.rows {
		clear(x.From(row, 0).Data[p.depth:x.Stride])
	}
	return x
}

// addDots multiplies by the transpose of the matrix, whose elements never leave the registers.
func (m packedWeight) addDots(w *worker, x vector.Rows, part vector.Part) {
	// This many numbers of x stay in the first cache while a task's rows pass over them.
	const cachedOfX, ahead = 4096, 4
	passes := generic.DivideUp(w.depth*min(w.rows, 4), cachedOfX)
	depth := vector.InBlocks(generic.DivideUp(w.depth, passes))
	for k := 0; k < w.depth; k += depth {
		block := vector.Extent{Rows: part.Columns, Columns: min(depth, w.depth-k)}
		w.space.AddPackedDots(w.sums, x.From(0, k), w.rows, m.Packed, vector.Part{Row: part.Column, Column: k, Extent: block, Ahead: ahead})
	}
}

// addAxpys multiplies by the matrix as it is stored.
func (m packedWeight) addAxpys(w *worker, x vector.Rows, part vector.Part) {
	for k := 0; k < w.depth; k += expandedRows {
		block := vector.Extent{Rows: min(expandedRows, w.depth-k), Columns: part.Columns}
		m.loadPanel(w.space, w.staged, k, part.Column, block)
		vector.AddProduct(w.sums, x.From(0, k).Factor(), w.staged, part.Extent, block.Rows)
	}
}
