// Package product is the one kernel for matrix products with a weight, and has the table of when it beats ATen.
//
// The weight may have any strides and a 16-bit dtype, or be packed. Sums are float32, and are rounded once.
package product

import (
	"iter"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/parallel"
)

// Name is the kernel's name in a plan.
const Name = "product"

// Kernel takes x, a weight and any bias, and gives x·weight + bias. The bias is broadcast.
type Kernel struct {
	Choice  Choice `json:"choice"`
	HasBias bool   `json:"has_bias"`
	// Packed is set if the weight is a packed matrix.
	Packed *Packed `json:"packed"`
	// SlabDepth is set if a provider computes in int8. That much of the depth shares a scale.
	SlabDepth int `json:"slab_depth,omitempty"`
	// Depth is set with it, since the memory for the levels of x grows with that.
	Depth int64 `json:"-"`
	// Skipping is set if a last argument says which tokens are live. The runner then gathers their rows.
	Skipping *Skipping `json:"skipping,omitempty"`
}

// Skipping says how a product leaves out padding.
type Skipping struct {
	// Left is the position of the left factor among the arguments.
	Left int `json:"left"`
	// Sums means that the tokens are the depth, as in a weight's gradient. Otherwise they are the rows.
	Sums bool `json:"sums"`
	// TokensAtOnce are gathered, and take TokenBytes each.
	TokensAtOnce int64 `json:"tokens_at_once"`
	TokenBytes   int64 `json:"-"`
}

func (k *Kernel) String() string {
	text := k.Choice.String()
	if k.Packed != nil {
		text = k.Packed.String() + "; " + text
	}
	if k.Skipping != nil {
		text += "; live tokens"
	}
	return text
}

// Working is the memory that a product may need beside its result.
func (k *Kernel) Working() (working kernels.Effort) {
	if k.Packed != nil && (k.Choice.Many == ATen || k.Choice.For(mostUsualRows) == ATen) {
		working.SharedBytes = k.Packed.panelBytes()
	}
	switch {
	case k.Choice.Many == Int8GEMM:
		working.ThreadBytes = int8ThreadBytes
		working.SharedBytes += min(mostBandBytes, mostBandRows*mostLevelBytes*k.Depth)
	case k.Choice.Many == Int8ATen:
		working.ThreadBytes = int64(k.SlabDepth) * quantizerBytesPerDepth
	case k.Choice.Many == GEMM || k.Choice.For(fewestRowsForMKL) == GEMM || k.Packed != nil:
		working.ThreadBytes = gemmThreadBytes
	}
	return working
}

// Run implements kernels.Runner.
func (k *Kernel) Run(tensors []kernels.Tensor, team parallel.Team) error {
	x, y := tensors[0], tensors[len(tensors)-1]
	p := &product{rows: x.Size(-2), depth: x.Size(-1), width: y.Size(-1), team: team}
	if !isMatrix(x, p.rows, p.depth) || !isMatrix(y, p.rows, p.width) {
		return kernels.ErrMisfit
	}
	p.x, p.y = x.Matrix(0), y.Matrix(0)

	parts := tensors[1 : len(tensors)-1]
	if last := len(parts) - 1; k.HasBias {
		p.bias = broadcast(parts[last], p.rows, p.width)
		parts = parts[:last]
	}
	p.weight = k.weightOf(parts, p.depth, p.width)
	switch {
	case p.weight == nil, k.HasBias && p.bias == nil:
		return kernels.ErrMisfit
	case k.Choice.For(int64(p.rows)) == GEMV:
		return p.weight.gemv(p)
	case k.Choice.For(int64(p.rows)) == Int8GEMM:
		return p.int8GEMM(k.SlabDepth)
	case k.Choice.For(int64(p.rows)) == PairGEMM:
		return p.pairGEMM()
	default:
		return p.gemm()
	}
}

// weight is one format of the right factor.
type weight interface {
	// loadPanel sets a panel to the part that starts at row k and a column.
	loadPanel(space *vector.Space, panel vector.Rows, k, column int, e vector.Extent)
	gemv(p *product) error
}

// weightOf is nil unless the tensors are a weight of that size.
func (k *Kernel) weightOf(parts []kernels.Tensor, depth, width int) weight {
	switch {
	case k.Packed != nil:
		return k.Packed.weightOf(parts, depth, width)
	case isMatrix(parts[0], depth, width):
		return denseWeight{parts[0].Matrix(0)}
	default:
		return nil
	}
}

func isMatrix(t kernels.Tensor, rows, columns int) bool {
	return t.HasMatrices(1, vector.Extent{Rows: rows, Columns: columns}) && vector.Converts(t.DType)
}

// broadcast is nil if a tensor cannot stand for a matrix of that size.
func broadcast(t kernels.Tensor, rows, columns int) *vector.Stored {
	if t.Size(-2) == 1 {
		rows = 1
	}
	if t.Size(-1) == 1 {
		columns = 1
	}
	if !isMatrix(t, rows, columns) {
		return nil
	}
	repeated := t.Matrix(0)
	if rows == 1 {
		repeated.Stride = 0
	}
	if columns == 1 {
		repeated.Step = 0
	}
	return &repeated
}

// product is one run: y = x·weight + bias.
type product struct {
	x, y               vector.Stored
	weight             weight
	bias               *vector.Stored
	rows, depth, width int
	team               parallel.Team
}

// worker is one thread's working memory.
type worker struct {
	*product
	space *vector.Space
	// staged holds a block of x, of the bias or of a packed weight, as float32.
	staged vector.Rows
	sums   vector.Rows
	panel  [mostStrips]vector.Rows
	// quantizers are made by the first task that needs them.
	quantizers []quantizer
}

// share runs numbered tasks, each with room for an extent of sums.
func (p *product) share(tasks int, sums vector.Extent, run func(w *worker, task int)) error {
	return parallel.Share(p.team, tasks, func(own iter.Seq[int]) {
		space := vector.NewSpace()
		defer space.Release()
		w := &worker{product: p, space: space, staged: space.Rows(rowsAtOnce, depthAtOnce)}
		for strip := range mostStrips {
			w.panel[strip] = space.Rows(depthAtOnce, stripColumns)
		}
		// A stride that is no power of two spreads the rows over the cache.
		w.sums = space.Rows(sums.Rows, sums.Columns+vector.Lanes)
		for task := range own {
			run(w, task)
		}
	})
}

// finish adds the bias to the sums of a part of y, and stores them.
func (w *worker) finish(sums vector.Rows, part vector.Part) {
	for row := 0; w.bias != nil && row < part.Rows; row += rowsAtOnce {
		for column := 0; column < part.Columns; column += panelColumns {
			block := vector.Extent{Rows: min(rowsAtOnce, part.Rows-row), Columns: min(panelColumns, part.Columns-column)}
			w.space.Load(w.staged, w.bias.From(part.Row+row, part.Column+column), block)
			vector.Add.ByElement(sums.From(row, column), sums.From(row, column), w.staged, block)
		}
	}
	w.space.Store(w.y.From(part.Row, part.Column), sums, part.Extent)
}

// columns is all rows of y, in up to count columns from the first.
func (p *product) columns(first, count int) vector.Part {
	return vector.Part{Column: first, Extent: vector.Extent{Rows: p.rows, Columns: min(count, p.width-first)}}
}
