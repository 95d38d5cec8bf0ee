package product

import (
	"iter"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
	"executorch_go/internal/system/parallel"
	"executorch_go/tensor"
)

// The names, at the border, of the kernels that come before and after ATen's int8 product.
const (
	QuantizationName = "quantization"
	RescalingName    = "rescaling"
)

// Quantization takes a factor, whose columns are its lines. It gives levels as [slabs, lines, slab depth], and scales
// as [slabs, lines].
type Quantization struct {
	Packed *Packed `json:"packed"`
	Depth  int     `json:"depth"`
}

// Run implements kernels.Runner.
func (q *Quantization) Run(tensors []kernels.Tensor, team parallel.Team) error {
	levels, scales := tensors[len(tensors)-2], tensors[len(tensors)-1]
	slabs, lines, slabDepth := levels.Size(-3), levels.Size(-2), levels.Size(-1)
	factor := (&Kernel{Packed: q.Packed}).weightOf(tensors[:len(tensors)-2], q.Depth, lines)
	if factor == nil {
		return kernels.ErrMisfit
	}
	strips, words := generic.DivideUp(lines, stripColumns), vector.InQuads.Words(slabDepth)
	return parallel.Share(team, slabs*strips, func(own iter.Seq[int]) {
		space := vector.NewSpace()
		defer space.Release()
		rounding, turned := newQuantizer(space, vector.InQuads, slabDepth), space.Rows(stripColumns, words)
		for task := range own {
			slab, line := task%slabs, task/slabs*stripColumns
			e := vector.Extent{Rows: min(slabDepth, q.Depth-slab*slabDepth), Columns: min(stripColumns, lines-line)}
			rounding.quantize(factor, slab*slabDepth, line, e)
			clear(rounding.words.Data[vector.InQuads.Words(e.Rows)*rounding.words.Stride:])
			vector.Transpose(turned, rounding.words, vector.Extent{Rows: words, Columns: e.Columns})
			space.Store(asWords(levels.Matrix(slab).From(line, 0), words), turned, vector.Extent{Rows: e.Columns, Columns: words})
			space.Store(scales.Matrix(0).From(slab, line), rounding.scales, vector.Extent{Rows: 1, Columns: e.Columns})
		}
	})
}

// asWords lets the routines that only move float32 take a matrix of 32-bit words.
func asWords(m vector.Stored, stride int) vector.Stored {
	return vector.Stored{Data: m.Data, DType: tensor.Float32, Stride: stride, Step: 1}
}

// Rescaling takes dense sums in int32 as [slabs, rows, columns], the scales of x and of the weight, and any bias.
// It gives their part of the product.
type Rescaling struct{}

// Run implements kernels.Runner.
func (*Rescaling) Run(tensors []kernels.Tensor, team parallel.Team) error {
	integers, ofRows, ofColumns, y := tensors[0], tensors[1], tensors[2], tensors[len(tensors)-1]
	p := &product{rows: y.Size(-2), width: y.Size(-1), y: y.Matrix(0), team: team}
	if hasBias := len(tensors) > 4; hasBias {
		if p.bias = broadcast(tensors[3], p.rows, p.width); p.bias == nil {
			return kernels.ErrMisfit
		}
	}
	zeros := vector.Rows{Data: make([]float32, panelColumns)}
	room := vector.Extent{Rows: rowsAtOnce, Columns: panelColumns}
	return p.share(generic.DivideUp(p.rows, rowsAtOnce), room, func(w *worker, task int) {
		for column := 0; column < p.width; column += panelColumns {
			part := p.columns(column, panelColumns)
			part.Row, part.Rows = task*rowsAtOnce, min(rowsAtOnce, p.rows-task*rowsAtOnce)
			for slab := range integers.Size(-3) {
				rowScales, columnScales := w.panel[0], w.panel[1]
				w.space.Load(rowScales, ofRows.Matrix(0).From(slab, part.Row), vector.Extent{Rows: 1, Columns: part.Rows})
				w.space.Load(columnScales, ofColumns.Matrix(0).From(slab, column), vector.Extent{Rows: 1, Columns: part.Columns})
				w.space.Load(w.staged, asWords(integers.Matrix(slab), p.width).From(part.Row, column), part.Extent)
				vector.Scaling{OfRows: rowScales.Data, OfColumns: columnScales, Starts: zeros}.Apply(w.sums, w.staged, part.Extent, slab > 0)
			}
			w.finish(w.sums, part)
		}
	})
}
