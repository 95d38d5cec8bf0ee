package attention

import (
	"bytes"
	"iter"
	"math"
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
)

// A mask is computed from the inputs, so only its values can say which keys a query sees. A key is skipped if its
// weight is sure to be 0, and masks are applied in full to any other.
const (
	// hiding is where a mask's value starts to count as hiding a key. Old models add -10,000.
	hiding = -9000
	// vast is more than any score or bias.
	vast = 1e30
	// vanishing is how far a score must be under another for its weight to be 0 in float32.
	vanishing = 104
)

// span is the keys of one query that no mask hides.
type span struct {
	first, end int
	// isPlain means that no mask changes a score in it.
	isPlain bool
	// lead is how far the masks put some key in the span above all that are outside.
	lead float32
}

// masking is what a worker knows of the masks of its head.
type masking struct {
	matrices []vector.Stored
	spans    []span
	staged   vector.Rows
}

// readMasks does no work for a head that has the masks of the one before.
func (w *worker) readMasks(head int) {
	isSame := len(w.spans) == w.queryCount
	if w.matrices == nil {
		w.matrices = make([]vector.Stored, len(w.masks))
		w.staged = w.space.Rows(1, 1)
	}
	w.spans = slices.Grow(w.spans[:0], w.queryCount)[:w.queryCount]
	for number, mask := range w.masks {
		matrix := mask.Matrix(head)
		isSame = isSame && len(matrix.Data) == len(w.matrices[number].Data)
		w.matrices[number] = matrix
	}
	for query := 0; query < w.queryCount && !isSame; query++ {
		w.spans[query] = w.spanOf(query)
	}
}

func (w *worker) spanOf(query int) span {
	s := span{end: w.keyCount, isPlain: true}
	highestHidden := float32(math.Inf(-1))
	for number := range w.masks {
		for _, fromEnd := range []bool{false, true} {
			highestHidden = max(highestHidden, w.trim(&s, number, query, fromEnd))
		}
	}
	if s.first == s.end {
		return span{end: w.keyCount}
	}
	var atFirst float32
	for number := range w.masks {
		value := w.maskValue(number, query, s.first)
		atFirst += value
		if w.hides(number, query, s.first) {
			atFirst = value
		}
		s.isPlain = s.isPlain && value == 0 && !w.hides(number, query, s.first) && w.run(s, number, query, false) == s.end-s.first
	}
	s.lead = atFirst - highestHidden
	return s
}

// trim takes what one mask hides off one end of a span, and returns the highest value there.
func (w *worker) trim(s *span, mask, query int, fromEnd bool) (highest float32) {
	threshold := float32(hiding)
	if len(w.masks) > 1 {
		// The other mask may be a bias that makes up for less.
		threshold = -vast
	}
	highest = float32(math.Inf(-1))
	for s.first < s.end {
		key := s.first
		if fromEnd {
			key = s.end - 1
		}
		value := w.maskValue(mask, query, key)
		if isHidden := value <= threshold; !isHidden {
			break
		}
		highest = max(highest, value)
		for _, later := range w.Masks[mask+1:] {
			// It may put a score back.
			if later.Selects {
				highest = max(highest, float32(later.Fill))
			}
		}
		if length := w.run(*s, mask, query, fromEnd); fromEnd {
			s.end -= length
		} else {
			s.first += length
		}
	}
	return highest
}

// run counts the equal elements at one end of a span.
func (w *worker) run(s span, mask, query int, fromEnd bool) int {
	switch hasEdges := w.Masks[mask].Edges != nil; {
	case hasEdges && fromEnd:
		return s.end - max(s.first, w.stretchAt(mask, query, s.end-1).First)
	case hasEdges:
		return min(s.end, w.stretchAt(mask, query, s.first).End) - s.first
	}
	size := int(w.matrices[mask].DType.Size())
	row := w.matrices[mask].From(query, s.first).Data[:(s.end-s.first)*size]
	length := size
	// A stretch continues the run if it equals itself, moved by one element.
	for _, stretch := range []int{256 * size, 16 * size, size} {
		for ; length+stretch <= len(row); length += stretch {
			at := length - size
			if fromEnd {
				at = len(row) - length - stretch
			}
			if !bytes.Equal(row[at:at+stretch], row[at+size:at+size+stretch]) {
				break
			}
		}
	}
	return length / size
}

// hides reports whether a selecting mask replaces a score.
func (w *worker) hides(mask, query, key int) bool {
	own, matrix := &w.Masks[mask], &w.matrices[mask]
	if own.Selects && own.Edges != nil {
		return (w.levelAt(mask, query, key) != 0) == own.HidesIf
	}
	return own.Selects && (matrix.Data[query*matrix.Stride+key] != 0) == own.HidesIf
}

// maskValue is what a mask adds to a score, or puts in its place.
func (w *worker) maskValue(mask, query, key int) float32 {
	switch {
	case w.hides(mask, query, key):
		return float32(w.Masks[mask].Fill)
	case w.Masks[mask].Selects:
		return 0
	case w.Masks[mask].Edges != nil:
		w.staged.Data[0] = w.levelAt(mask, query, key)
	default:
		w.space.Load(w.staged, w.matrices[mask].From(query, key), vector.Extent{Rows: 1, Columns: 1})
	}
	if w.Masks[mask].Subtracts {
		return -w.staged.Data[0]
	}
	return w.staged.Data[0]
}

// blockAt needs the block's queries in queryRows.
func (w *worker) blockAt(firstQuery, queries int) block {
	b := block{firstQuery: firstQuery, queries: queries, firstKey: w.keyCount, plainEnd: w.keyCount}
	lead := float32(math.Inf(1))
	for _, s := range w.spans[firstQuery : firstQuery+queries] {
		b.firstKey = min(b.firstKey, s.first)
		b.endKey = max(b.endKey, s.end)
		b.plainFirst = max(b.plainFirst, s.first)
		b.plainEnd = min(b.plainEnd, s.end)
		if !s.isPlain {
			b.plainEnd = 0
		}
		if s.end-s.first < w.keyCount {
			lead = min(lead, s.lead)
		}
	}
	if isSafe := lead > vast || float64(lead) > 2*w.largestScore(queries)+vanishing; !isSafe {
		b.firstKey, b.endKey = 0, w.keyCount
	}
	if w.arithmetic != vector.Floats {
		// A word has two keys.
		b.firstKey, b.endKey = b.firstKey&^1, min(b.endKey+b.endKey%2, w.keyCount)
	}
	if b.plainEnd <= b.plainFirst {
		b.plainFirst, b.plainEnd = b.endKey, b.endKey
	}
	return b
}

// largestScore bounds the magnitude of a block's scores by the lengths of its queries and of the keys.
func (w *worker) largestScore(queries int) float64 {
	if w.Cap != 0 {
		return math.Abs(float64(w.Cap))
	}
	longest := func(rows vector.Rows, count int) (length float64) {
		for row := range count {
			var squares float32
			for _, x := range rows.From(row, 0).Data[:w.keyWidth] {
				squares += x * x
			}
			length = max(length, math.Sqrt(float64(squares)))
		}
		return length
	}
	return math.Abs(float64(w.Scale)) * longest(w.queryRows, queries) * longest(w.keyRows, w.keyCount)
}

// margins gives the chunks of a block that a mask may change.
func (b block) margins() iter.Seq2[int, vector.Extent] {
	return func(visit func(int, vector.Extent) bool) {
		for _, margin := range [][2]int{{b.firstKey, b.plainFirst}, {b.plainEnd, b.endKey}} {
			for key, e := range b.chunksOf(margin[0], margin[1]) {
				if !visit(key, e) {
					return
				}
			}
		}
	}
}

func (w *worker) applyMasks(b block, blind []int) {
	for key, e := range b.margins() {
		for number, mask := range w.Masks {
			if mask.Selects {
				w.replaceHidden(w.scores, number, b, key, e, float32(mask.Fill))
				continue
			}
			apply := vector.Add
			if mask.Subtracts {
				apply = vector.Subtract
			}
			w.loadMask(number, b, key, e)
			apply.ByElement(w.scores.From(key, 0), w.scores.From(key, 0), w.chunk, e)
			if len(blind) > 0 && mask.rounds() {
				w.roundColumns(w.scores.From(key, 0), blind, mask.RoundsTo, e)
			}
		}
	}
}

// cutGradients matters only to a query that sees nothing, whose replaced scores have weights above 0.
func (w *worker) cutGradients(b block) {
	if !slices.ContainsFunc(w.Masks, func(mask Mask) bool { return mask.Selects }) {
		return
	}
	for key, e := range b.margins() {
		for number := range w.Masks {
			w.replaceHidden(w.scoreGradients, number, b, key, e, 0)
		}
	}
}

func (w *worker) replaceHidden(in vector.Rows, mask int, b block, firstKey int, e vector.Extent, with float32) {
	for query := range e.Columns {
		if own := &w.Masks[mask]; own.Selects && own.Edges != nil && !w.hasBits(mask) {
			for each := range w.stretches(mask, b.firstQuery+query, kernels.Range{First: firstKey, End: firstKey + e.Rows}) {
				if (each.value != 0) == own.HidesIf {
					fillColumn(in, query, each.Range, with)
				}
			}
			continue
		}
		for key := firstKey; key < firstKey+e.Rows; key++ {
			if w.hides(mask, b.firstQuery+query, key) {
				*in.At(key, query) = with
			}
		}
	}
}
