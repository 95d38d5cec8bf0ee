package product

import (
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
)

const (
	// A slab of the depth is quantized at once. Ours stays in cache, and ATen needs a long one for its speed.
	deepestSlab, deepestSlabForATen = 768, 4096
	// Each task quantizes its own parts of both factors, so it is large.
	int8Rows, int8Columns = 528, 1024

	quantizerBytesPerDepth = 6 * stripColumns
	int8ThreadBytes        = 4*int8Rows*int8Columns + deepestSlab*(2*int8Rows+quantizerBytesPerDepth)
)

// quantizer rounds a strip of a factor's lines at a time. Those are the columns of its words.
type quantizer struct {
	form                  vector.WordForm
	space                 *vector.Space
	values, words, scales vector.Rows
}

func newQuantizer(space *vector.Space, form vector.WordForm, slabDepth int) quantizer {
	return quantizer{
		form:   form,
		space:  space,
		values: space.Rows(slabDepth, stripColumns),
		words:  space.Rows(form.Words(slabDepth), stripColumns),
		scales: space.Rows(2, stripColumns),
	}
}

func (q *quantizer) quantize(factor weight, k, line int, e vector.Extent) {
	factor.loadPanel(q.space, q.values, k, line, e)
	q.form.Quantize(q.words, q.scales, q.values, e)
}

// levels is a worker's memory for int8.
type levels struct {
	quantizer
	kind vector.Arithmetic
	// xWords has a row for each of a task's, and xScales a number. tile has the sums of some, in int32.
	xWords, xScales, tile vector.Rows
}

func (p *product) int8GEMM(slabDepth int) error {
	return p.shareParts(vector.Extent{Rows: int8Rows, Columns: int8Columns}, func(w *worker, part vector.Part) {
		if w.levels == nil {
			rows := min(int8Rows, p.rows)
			kind, form := vector.Int8()
			w.levels = &levels{
				quantizer: newQuantizer(w.space, form, slabDepth),
				kind:      kind,
				xWords:    w.space.Rows(rows, form.Words(slabDepth)+vector.Lanes),
				xScales:   w.space.Rows(1, rows),
				tile:      w.space.Rows(rowsAtOnce, stripColumns),
			}
		}
		for k := 0; k < p.depth; k += slabDepth {
			w.addInt8Slab(part, k, min(slabDepth, p.depth-k))
		}
		w.finish(w.sums, part)
	})
}

func (w *worker) addInt8Slab(part vector.Part, k, depth int) {
	l, words := w.levels, w.levels.form.Words(depth)
	for row := 0; row < part.Rows; row += stripColumns {
		rows := min(stripColumns, part.Rows-row)
		l.quantize(denseWeight{w.x.Transposed()}, k, part.Row+row, vector.Extent{Rows: depth, Columns: rows})
		vector.Transpose(l.xWords.From(row, 0), l.words, vector.Extent{Rows: words, Columns: rows})
		copy(l.xScales.Data[row:], l.scales.Data[:rows])
	}
	for strip := range generic.DivideUp(part.Columns, stripColumns) {
		column := strip * stripColumns
		columns := min(stripColumns, part.Columns-column)
		l.quantize(w.weight, k, part.Column+column, vector.Extent{Rows: depth, Columns: columns})
		l.kind.Arrange(l.words, vector.Extent{Rows: words, Columns: columns})
		for row := 0; row < part.Rows; row += rowsAtOnce {
			e := vector.Extent{Rows: min(rowsAtOnce, part.Rows-row), Columns: columns}
			l.kind.Product(l.tile, l.xWords.From(row, 0).Factor(), l.words, e, words)
			rescale(w.sums.From(row, column), l.tile, l.xScales.Data[row:], l.scales, e, k > 0)
		}
	}
}

// rescale sets sums to some integers times the scales of their rows and columns, or adds those. It spoils the integers.
func rescale(sums, integers vector.Rows, ofRows []float32, ofColumns vector.Rows, e vector.Extent, adds bool) {
	vector.ScaleInteger.ByElement(integers, integers, ofColumns.Repeated(), e)
	scales := vector.Rows{Data: ofRows, Stride: 1}
	if !adds {
		vector.Multiply.ByRow(sums, integers, scales, e)
		return
	}
	vector.Multiply.ByRow(integers, integers, scales, e)
	vector.Add.ByElement(sums, sums, integers, e)
}
