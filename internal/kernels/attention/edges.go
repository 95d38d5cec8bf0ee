package attention

import (
	"encoding/binary"
	"iter"
	"sort"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/tensor"
)

// A mask of two values comes as int32 edges, unless it has so many that a bit for each key takes less.

// stretch is some keys of one query over which such a mask has one value.
type stretch struct {
	kernels.Range
	value float32
}

func (w *worker) hasBits(mask int) bool { return w.masks[mask].DType == tensor.Int8 }

// bits is a query's row, with the first key in the lowest bit.
type bits []byte

func (b bits) at(key int) byte { return b[key/8] >> (key % 8) & 1 }

// levelAt is a mask's value at one key.
func (w *worker) levelAt(mask, query, key int) float32 {
	if w.hasBits(mask) {
		return float32(w.Masks[mask].Edges[bits(w.matrices[mask].From(query, 0).Data).at(w.firstKey+key)])
	}
	return w.stretchAt(mask, query, key).value
}

// stretchAt finds the longest one that has a key.
func (w *worker) stretchAt(mask, query, key int) stretch {
	if w.hasBits(mask) {
		return w.stretchOfBits(mask, query, key)
	}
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

func (w *worker) stretchOfBits(mask, query, key int) stretch {
	row := bits(w.matrices[mask].From(query, 0).Data)
	level := row.at(w.firstKey + key)
	// beyond is the nearest key in a direction that has the other value, or lies outside.
	beyond := func(step int) int {
		at := key
		for 0 <= at && at < w.keyCount && row.at(w.firstKey+at) == level {
			if position := w.firstKey + at; position%8 == 0 && row[position/8] == -level && step > 0 {
				at += 7
			}
			at += step
		}
		return at
	}
	return stretch{Range: kernels.Range{First: beyond(-1) + 1, End: min(beyond(1), w.keyCount)}, value: float32(w.Masks[mask].Edges[level])}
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
	levels := w.Masks[mask].Edges
	if levels == nil {
		w.space.Load(w.chunk, w.matrices[mask].From(b.firstQuery, firstKey).Transposed(), e)
		return
	}
	for query := range e.Columns {
		if w.hasBits(mask) {
			row := bits(w.matrices[mask].From(b.firstQuery+query, 0).Data)
			for key := range e.Rows {
				*w.chunk.At(key, query) = float32(levels[row.at(w.firstKey+firstKey+key)])
			}
			continue
		}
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
