package attention

import (
	"iter"

	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/parallel"
)

// chunkKeys rows of scores stay in the nearest cache between the steps that are applied to them. They are whole tiles.
const chunkKeys = 60

// worker is one thread. It computes a part of a head at a time.
type worker struct {
	*job
	space *vector.Space
	masking

	// These hold a whole head, with a row for each key.
	keyRows, valueRows, keyGradients, valueGradients vector.Rows
	// These have a row for each key too, but only a block's columns. capped is the tanh under a cap.
	scores, scoreGradients, capped vector.Rows
	// These have a block's rows.
	queryRows, gradientRows vector.Rows
	// These have a block's columns, and a row for each feature.
	queryColumns, gradientColumns, resultColumns vector.Rows
	// These have a number for each column of a block.
	largest, sums, drift vector.Rows
	chunk                vector.Rows

	// keysAlong and valuesAlong are a head's as factors whose depth is the features, and the other two the keys.
	keysAlong, valuesAlong, keysDown, valuesDown vector.Rows
	// queriesDown is a block's queryColumns as a factor.
	queriesDown vector.Rows
	// leftRoom and rightRoom are for the factors of one product.
	leftRoom, rightRoom vector.Rows

	one, zero, scale, cap, gradientScale vector.Rows
}

// part is one of the tasks that share a head's blocks.
type part struct{ head, number, count int }

// has deals the blocks out back and forth, since under a causal mask each is more work than the one before.
func (p part) has(block int) bool {
	place := block % (2 * p.count)
	return min(place, 2*p.count-1-place) == p.number
}

// headTotals has the gradients of a head's keys and values, from its first part until its last.
type headTotals struct {
	turns        parallel.Turns
	space        *vector.Space
	keys, values vector.Rows
}

// spacesOfTotals are apart, since those of workers grow larger.
var spacesOfTotals vector.Spaces

// block is some queries, and the range of keys that any of them sees.
type block struct {
	firstQuery, queries int
	firstKey, endKey    int
	// No mask changes a score from plainFirst up to plainEnd.
	plainFirst, plainEnd int
}

// chunks gives the first key and the extent of each part of a block's scores.
func (b block) chunks() iter.Seq2[int, vector.Extent] { return b.chunksOf(b.firstKey, b.endKey) }

func (b block) chunksOf(first, end int) iter.Seq2[int, vector.Extent] {
	return func(visit func(int, vector.Extent) bool) {
		for key := first; key < end; key += chunkKeys {
			if !visit(key, vector.Extent{Rows: min(chunkKeys, end-key), Columns: b.queries}) {
				return
			}
		}
	}
}

// columns is the extent of a block's columns in that many rows.
func (b block) columns(rows int) vector.Extent { return vector.Extent{Rows: rows, Columns: b.queries} }

func newWorker(j *job, space *vector.Space) *worker {
	queries, widest := min(blockQueries, j.queryCount), max(j.keyWidth, j.valueWidth)
	w := &worker{
		job:           j,
		space:         space,
		keyRows:       space.Rows(j.keyCount, j.keyWidth),
		valueRows:     space.Rows(j.keyCount, j.valueWidth),
		scores:        space.Rows(j.keyCount, queries),
		queryRows:     space.Rows(queries, widest),
		queryColumns:  space.Rows(j.keyWidth, queries),
		resultColumns: space.Rows(widest, queries),
		largest:       space.Rows(1, queries).Repeated(),
		sums:          space.Rows(1, queries).Repeated(),
		chunk:         space.Rows(chunkKeys, queries),
		one:           space.Number(1),
		zero:          space.Number(0),
		scale:         space.Number(float32(j.Scale)),
		cap:           space.Number(float32(j.Cap)),
		gradientScale: space.Number(float32(j.GradientScale)),
	}
	w.makeRoomForWords(queries, widest)
	w.capped = w.scores
	if j.IsBackward() {
		w.keyGradients = space.Rows(j.keyCount, j.keyWidth)
		w.valueGradients = space.Rows(j.keyCount, j.valueWidth)
		w.scoreGradients = space.Rows(j.keyCount, queries)
		w.gradientRows = space.Rows(queries, j.valueWidth)
		w.gradientColumns = space.Rows(j.valueWidth, queries)
		w.drift = space.Rows(1, queries).Repeated()
	}
	if j.IsBackward() && j.Cap != 0 {
		w.capped = space.Rows(j.keyCount, queries)
	}
	return w
}

func (w *worker) makeRoomForWords(queries, widest int) {
	kind := w.arithmetic
	w.keysAlong = kind.Room(w.space, w.keyCount, kind.Words(w.keyWidth))
	w.queriesDown = kind.Room(w.space, kind.Words(w.keyWidth), queries)
	w.rightRoom = kind.Room(w.space, kind.Words(max(w.keyCount, widest, queries)), max(queries, widest))
	if !w.IsBackward() {
		w.valuesDown = kind.Room(w.space, kind.Words(w.keyCount), w.valueWidth)
		return
	}
	w.valuesAlong = kind.Room(w.space, w.keyCount, kind.Words(w.valueWidth))
	w.keysDown = kind.Room(w.space, kind.Words(w.keyCount), w.keyWidth)
	w.leftRoom = kind.Room(w.space, chunkKeys, kind.Words(queries))
}

func (w *worker) loadHead(head int) {
	kind := w.arithmetic
	keys, values := vector.Extent{Rows: w.keyCount, Columns: w.keyWidth}, vector.Extent{Rows: w.keyCount, Columns: w.valueWidth}
	w.space.Load(w.keyRows, w.keys.Matrix(head), keys)
	w.space.Load(w.valueRows, w.values.Matrix(head), values)
	w.keysAlong = kind.Along(w.space, w.keysAlong, w.keyRows, keys)
	if w.IsBackward() {
		w.valuesAlong = kind.Along(w.space, w.valuesAlong, w.valueRows, values)
		w.keysDown = kind.Down(w.keysDown, w.keyRows, keys)
	} else {
		w.valuesDown = kind.Down(w.valuesDown, w.valueRows, values)
	}
	w.readMasks(head)
}

// blocks loads a head, and gives each block once its weights are in scores. Their sums are not yet 1, but in sums.
func (w *worker) blocks(p part) iter.Seq[block] {
	head := p.head
	return func(visit func(block) bool) {
		w.loadHead(head)
		for first := 0; first < w.queryCount; first += blockQueries {
			if !p.has(first / blockQueries) {
				continue
			}
			rows := vector.Extent{Rows: min(blockQueries, w.queryCount-first), Columns: w.keyWidth}
			w.space.Load(w.queryRows, w.queries.Matrix(head).From(first, 0), rows)
			b := w.blockAt(first, rows.Rows)
			vector.Transpose(w.queryColumns, w.queryRows, rows)
			vector.Multiply.ByRow(w.queryColumns, w.queryColumns, w.scale, b.columns(w.keyWidth))
			w.queriesDown = w.arithmetic.Down(w.queriesDown, w.queryColumns, b.columns(w.keyWidth))
			w.score(b, nil)
			w.rescoreBlind(b)
			w.weigh(b)
			if !visit(b) {
				return
			}
		}
	}
}

// score also finds each query's largest. It rounds the masked scores of the blind queries.
func (w *worker) score(b block, blind []int) {
	for key, e := range b.chunks() {
		scores := w.scores.From(key, 0)
		w.arithmetic.Product(scores, w.keysAlong.From(key, 0).Factor(), w.queriesDown, e, w.arithmetic.Words(w.keyWidth))
		if w.Cap != 0 {
			vector.Tanh.Apply(w.capped.From(key, 0), scores, e)
			vector.Multiply.ByRow(scores, w.capped.From(key, 0), w.cap, e)
		}
	}
	w.applyMasks(b, blind)
	first := w.scores.From(b.firstKey, 0)
	vector.Second.ByElement(w.largest, first, first, b.columns(1))
	vector.Larger.ByElement(w.largest, first, w.largest, b.columns(b.endKey-b.firstKey))
}

func (w *worker) weigh(b block) {
	vector.Second.ByRow(w.sums, w.sums, w.zero, b.columns(1))
	for key, e := range b.chunks() {
		scores := w.scores.From(key, 0)
		vector.Subtract.ByElement(scores, scores, w.largest, e)
		vector.Exp.Apply(scores, scores, e)
		vector.Add.ByElement(w.sums, w.sums, scores, e)
	}
}

// mix sets resultColumns to the sum of some rows, one for each key, under a block's weights.
func (w *worker) mix(b block, rowsDown, weights vector.Rows, width int) {
	kind, keys := w.arithmetic, b.endKey-b.firstKey
	left := rowsDown.From(kind.Words(b.firstKey), 0).Transposed()
	right := kind.Down(w.rightRoom, weights.From(b.firstKey, 0), b.columns(keys))
	kind.Product(w.resultColumns, left, right, b.columns(width), kind.Words(keys))
}

// storeResult overwrites queryRows.
func (w *worker) storeResult(b block, to vector.Stored, width int) {
	vector.Transpose(w.queryRows, w.resultColumns, b.columns(width))
	w.space.Store(to.From(b.firstQuery, 0), w.queryRows, vector.Extent{Rows: b.queries, Columns: width})
}

func (w *worker) forward(p part) {
	for b := range w.blocks(p) {
		w.mix(b, w.valuesDown, w.scores, w.valueWidth)
		vector.Divide.ByElement(w.resultColumns, w.resultColumns, w.sums, b.columns(w.valueWidth))
		w.storeResult(b, w.output.Matrix(p.head), w.valueWidth)
	}
}

func (w *worker) backward(p part, totals *headTotals) {
	totals.turns.Take(p.number, func() { w.differentiate(p) }, func() { w.addUp(p, totals) })
}

// differentiate stores the gradients of a part's queries, and leaves its share of the others in the worker.
func (w *worker) differentiate(p part) {
	head := p.head
	clear(w.keyGradients.Data)
	clear(w.valueGradients.Data)
	for b := range w.blocks(p) {
		w.loadGradient(head, b)
		if w.Values {
			w.spread(b, w.valueGradients, w.scores, w.gradientRows, w.valueWidth)
		}
		if w.Queries || w.Keys {
			w.differentiateScores(b)
		}
		if w.Keys {
			w.spread(b, w.keyGradients, w.scoreGradients, w.queryRows, w.keyWidth)
		}
		if w.Queries {
			w.mix(b, w.keysDown, w.scoreGradients, w.keyWidth)
			vector.Multiply.ByRow(w.resultColumns, w.resultColumns, w.gradientScale, b.columns(w.keyWidth))
			w.storeResult(b, w.gradients.queries.Matrix(head), w.keyWidth)
		}
	}
}

func (w *worker) addUp(p part, totals *headTotals) {
	ofKeys, ofValues := vector.Extent{Rows: w.keyCount, Columns: w.keyWidth}, vector.Extent{Rows: w.keyCount, Columns: w.valueWidth}
	if p.number > 0 {
		vector.Add.ByElement(w.keyGradients, w.keyGradients, totals.keys, ofKeys)
		vector.Add.ByElement(w.valueGradients, w.valueGradients, totals.values, ofValues)
	}
	if p.number < p.count-1 {
		if p.number == 0 {
			totals.space = spacesOfTotals.Take()
			totals.keys, totals.values = totals.space.Rows(w.keyCount, w.keyWidth), totals.space.Rows(w.keyCount, w.valueWidth)
		}
		copy(totals.keys.Data, w.keyGradients.Data)
		copy(totals.values.Data, w.valueGradients.Data)
		return
	}
	if p.number > 0 {
		totals.space.Release()
	}
	if w.Keys {
		vector.Multiply.ByRow(w.keyGradients, w.keyGradients, w.gradientScale, ofKeys)
		w.space.Store(w.gradients.keys.Matrix(p.head), w.keyGradients, ofKeys)
	}
	if w.Values {
		w.space.Store(w.gradients.values.Matrix(p.head), w.valueGradients, ofValues)
	}
}

// loadGradient divides the output's gradient by the sums, which is less work than dividing the weights.
func (w *worker) loadGradient(head int, b block) {
	rows := vector.Extent{Rows: b.queries, Columns: w.valueWidth}
	w.space.Load(w.gradientRows, w.outputGradient.Matrix(head).From(b.firstQuery, 0), rows)
	vector.Divide.ByRow(w.gradientRows, w.gradientRows, vector.Rows{Data: w.sums.Data, Stride: 1}, rows)
	vector.Transpose(w.gradientColumns, w.gradientRows, rows)
}

// spread adds to each key's row the sum of a block's rows under that key's weights.
func (w *worker) spread(b block, to, weights, rows vector.Rows, width int) {
	kind := w.arithmetic
	right := kind.Down(w.rightRoom, rows, vector.Extent{Rows: b.queries, Columns: width})
	for key, e := range b.chunks() {
		left := kind.Along(w.space, w.leftRoom, weights.From(key, 0), e)
		kind.AddProduct(to.From(key, 0), left.Factor(), right, vector.Extent{Rows: e.Rows, Columns: width}, kind.Words(b.queries))
	}
}

// differentiateScores gives each weight times its gradient, less the mean of those gradients under the weights.
func (w *worker) differentiateScores(b block) {
	vector.Second.ByRow(w.drift, w.drift, w.zero, b.columns(1))
	right := w.arithmetic.Down(w.rightRoom, w.gradientColumns, b.columns(w.valueWidth))
	for key, e := range b.chunks() {
		gradients := w.scoreGradients.From(key, 0)
		w.arithmetic.Product(gradients, w.valuesAlong.From(key, 0).Factor(), right, e, w.arithmetic.Words(w.valueWidth))
		vector.Multiply.ByElement(w.chunk, gradients, w.scores.From(key, 0), e)
		vector.Add.ByElement(w.drift, w.drift, w.chunk, e)
	}
	vector.Divide.ByElement(w.drift, w.drift, w.sums, b.columns(1))
	for key, e := range b.chunks() {
		gradients := w.scoreGradients.From(key, 0)
		vector.Subtract.ByElement(gradients, gradients, w.drift, e)
		vector.Multiply.ByElement(gradients, gradients, w.scores.From(key, 0), e)
		if w.Cap != 0 {
			vector.Multiply.ByElement(w.chunk, w.capped.From(key, 0), w.capped.From(key, 0), e)
			vector.SubtractFrom.ByRow(w.chunk, w.chunk, w.one, e)
			vector.Multiply.ByElement(gradients, gradients, w.chunk, e)
		}
	}
	w.cutGradients(b)
}
