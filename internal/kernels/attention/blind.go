package attention

import (
	"math"
	"slices"

	"executorch_go/internal/kernels/vector"
	"executorch_go/tensor"
)

// A query is blind if added masks hide every key from it. Its weights then come from what is left of its scores once
// their sums with the masks are rounded, which in 16 bits is little or nothing. So those sums are rounded as the graph
// rounds them. Those of other queries keep all their digits.

func (m Mask) rounds() bool { return m.RoundsTo == tensor.Float16 || m.RoundsTo == tensor.BFloat16 }

// rescoreBlind needs a block's scores and their largest, and keeps both up to date.
func (w *worker) rescoreBlind(b block) {
	if !slices.ContainsFunc(w.Masks, Mask.rounds) {
		return
	}
	var blind []int
	for query, largest := range w.largest.Data[:b.queries] {
		// A vast mask leaves nothing of a score in float32 either.
		if largest <= hiding && largest > -vast {
			blind = append(blind, query)
		}
	}
	if len(blind) == 0 {
		return
	}
	w.score(b, blind)

	// If every sum overflows, the weights would be NaN, and one padded position would spoil the whole batch.
	hasOverflowed := func(query int) bool { return math.IsInf(float64(w.largest.Data[query]), -1) }
	if slices.ContainsFunc(blind, hasOverflowed) {
		w.score(b, slices.DeleteFunc(blind, hasOverflowed))
	}
}

// roundColumns rounds the scores of some queries in a chunk.
func (w *worker) roundColumns(scores vector.Rows, queries []int, dtype tensor.DType, e vector.Extent) {
	w.space.Round(w.chunk, scores, dtype, e)
	for key := range e.Rows {
		for _, query := range queries {
			*scores.At(key, query) = *w.chunk.At(key, query)
		}
	}
}
