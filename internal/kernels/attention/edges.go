package attention

import (
	"encoding/binary"
	"iter"
	"sort"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
)

// stretch is some keys of one query over which a mask that is given by its edges has one value.
type stretch struct {
	kernels.Range
	value float32
}

// stretchAt finds the longest one that has a key.
func (w *worker) stretchAt(mask, query, key int) stretch {
	const edgeBytes = 4
	row, count := w.matrices[mask].From(query, 0).Data, w.masks[mask].Size(-1)
	edge := func(number int) int { return int(binary.NativeEndian.Uint32(row[edgeBytes*number:])) - w.firstKey }
	passed := sort.Search(count, func(number int) bool { return edge(number) > key })
	found := stretch{Range: kernels.Range{End: w.keyCount}, value: float32(w.Masks[mask].Edges[passed%2])}
	if passed > 0 {
		found.First = max(0, edge(passed-1))
	}
	if passed < count {
		found.End = min(found.End, edge(passed))
	}
	return found
}

// stretches gives those that cover a range of keys, cut down to it.
func (w *worker) stretches(mask, query int, keys kernels.Range) iter.Seq[stretch] {
	return func(visit func(stretch) bool) {
		for key := keys.First; key < keys.End; {
			next := w.stretchAt(mask, query, key)
			next.First, next.End = key, min(next.End, keys.End)
			if !visit(next) {
				return
			}
			key = next.End
		}
	}
}

// loadMask sets chunk to an added mask's values for a block's queries, from a key on.
func (w *worker) loadMask(mask int, b block, firstKey int, e vector.Extent) {
	if w.Masks[mask].Edges == nil {
		w.space.Load(w.chunk, w.matrices[mask].From(b.firstQuery, firstKey).Transposed(), e)
		return
	}
	for query := range e.Columns {
		for each := range w.stretches(mask, b.firstQuery+query, kernels.Range{First: firstKey, End: firstKey + e.Rows}) {
			fillColumn(w.chunk, query, kernels.Range{First: each.First - firstKey, End: each.End - firstKey}, each.value)
		}
	}
}

func fillColumn(in vector.Rows, column int, rows kernels.Range, with float32) {
	for at := rows.First*in.Stride + column; at < rows.End*in.Stride; at += in.Stride {
		in.Data[at] = with
	}
}
