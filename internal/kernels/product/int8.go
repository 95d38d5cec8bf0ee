package product

import (
	"iter"

	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
	"executorch_go/internal/system/parallel"
)

const (
	// A slab of the depth is quantized at once. Ours stays in cache, and ATen needs a long one for its speed.
	deepestSlab, deepestSlabForATen = 768, 4096
	// The weight is quantized again for each band of x, so a band is as tall as these allow.
	mostBandRows, mostBandBytes = 2 * mostRows, 18 << 20
	// A task takes that many strips of the weight.
	int8Strips = 2

	mostLevelBytes         = 2
	quantizerBytesPerDepth = (4 + mostLevelBytes) * stripColumns
	int8ThreadBytes        = 4*mostBandRows*(int8Strips*stripColumns+vector.Lanes) + int8Strips*deepestSlab*quantizerBytesPerDepth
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

// slab is a part of the depth of x, quantized. It has a row of words and a scale for each row of x.
type slab struct {
	firstK, depth int
	words, scales vector.Rows
}

// int8GEMM quantizes a band of x for all threads, and each task its own strips of the weight.
func (p *product) int8GEMM(slabDepth int) error {
	form, _ := vector.Int8().Forms()
	rowBytes := 4 * generic.DivideUp(p.depth, slabDepth) * (vector.Padded(form.Words(slabDepth)) + 1)
	bands := generic.DivideUp(p.rows, min(max(1, mostBandBytes/rowBytes), mostBandRows))
	for number := range bands {
		first, end := number*p.rows/bands, (number+1)*p.rows/bands
		if err := p.band(first, end).multiplyInInt8(slabDepth, rowBytes); err != nil {
			return err
		}
	}
	return nil
}

// band is the product of some rows.
func (p *product) band(first, end int) *product {
	band := *p
	band.x, band.y, band.rows = p.x.From(first, 0), p.y.From(first, 0), end-first
	if p.bias != nil {
		bias := p.bias.From(first, 0)
		band.bias = &bias
	}
	return &band
}

func (p *product) multiplyInInt8(slabDepth, rowBytes int) error {
	shared := vector.NewSharedSpace()
	defer shared.Release()
	// A row to spare covers the padding.
	shared.Reserve((p.rows + 1) * rowBytes)
	slabs, err := p.quantizeX(shared, slabDepth)
	if err != nil {
		return err
	}
	_, form := vector.Int8().Forms()
	return p.shareParts(vector.Extent{Rows: mostBandRows, Columns: int8Strips * stripColumns}, func(w *worker, part vector.Part) {
		for len(w.quantizers) < int8Strips {
			w.quantizers = append(w.quantizers, newQuantizer(w.space, form, slabDepth))
		}
		for _, each := range slabs {
			w.addSlab(part, each)
		}
		w.finish(w.sums, part)
	})
}

func (p *product) quantizeX(shared *vector.Space, slabDepth int) ([]slab, error) {
	form, _ := vector.Int8().Forms()
	var slabs []slab
	for k := 0; k < p.depth; k += slabDepth {
		depth := min(slabDepth, p.depth-k)
		slabs = append(slabs, slab{firstK: k, depth: depth, words: shared.Rows(p.rows, form.Words(depth)), scales: shared.Rows(1, p.rows)})
	}
	return slabs, parallel.Share(p.team, len(slabs)*generic.DivideUp(p.rows, stripColumns), func(own iter.Seq[int]) {
		space := vector.NewSpace()
		defer space.Release()
		q := newQuantizer(space, form, slabDepth)
		for task := range own {
			to, row := slabs[task%len(slabs)], task/len(slabs)*stripColumns
			rows := min(stripColumns, p.rows-row)
			q.quantize(denseWeight{p.x.Transposed()}, to.firstK, row, vector.Extent{Rows: to.depth, Columns: rows})
			vector.Transpose(to.words.From(row, 0), q.words, vector.Extent{Rows: form.Words(to.depth), Columns: rows})
			copy(to.scales.Data[row:], q.scales.Data[:rows])
		}
	})
}

func (w *worker) addSlab(part vector.Part, x slab) {
	kind, strips := vector.Int8(), w.quantizers[:generic.DivideUp(part.Columns, stripColumns)]
	words := strips[0].form.Words(x.depth)
	columnsOf := func(strip int) int { return min(stripColumns, part.Columns-strip*stripColumns) }
	// The panels are free, since the weight goes to the quantizers.
	tile, starts := w.panel[0], w.panel[1]
	for strip, q := range strips {
		q.quantize(w.weight, x.firstK, part.Column+strip*stripColumns, vector.Extent{Rows: x.depth, Columns: columnsOf(strip)})
		kind.Arrange(q.words, starts.From(strip, 0), vector.Extent{Rows: words, Columns: columnsOf(strip)})
	}
	for row := 0; row < part.Rows; row += rowsAtOnce {
		left, scales := x.words.From(part.Row+row, 0).Factor(), x.scales.Data[part.Row+row:]
		for strip, q := range strips {
			e := vector.Extent{Rows: min(rowsAtOnce, part.Rows-row), Columns: columnsOf(strip)}
			kind.Product(tile, left, q.words, e, words)
			scaling := vector.Scaling{OfRows: scales, OfColumns: q.scales, Starts: starts.From(strip, 0)}
			scaling.Apply(w.sums.From(row, strip*stripColumns), tile, e, x.firstK > 0)
		}
	}
}
