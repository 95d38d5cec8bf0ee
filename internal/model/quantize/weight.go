package quantize

import (
	"bytes"
	"io"
	"math"
	"sync"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/format/numbers"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/system"
)

// weight reads as the blob of a packed matrix. It packs the rows that are asked for, and keeps none.
type weight struct {
	packed.Encoding
	entry     datamap.Entry
	algorithm Algorithm
	hqqRounds func() (int, error)
	header    func() ([]byte, error)
	// A row may be asked for more than once, so each has its own entry.
	misses []miss
}

// miss is how far packed elements are from the originals.
type miss struct {
	// squares is that of the differences, and norm that of the originals.
	squares, norm float64
}

func newWeight(entry datamap.Entry, options Options) (*weight, error) {
	w := &weight{Encoding: options.encodingOf(*entry.Layout), entry: entry, algorithm: options.Algorithm}
	w.hqqRounds = sync.OnceValues(w.countRounds)
	w.header = sync.OnceValues(w.makeHeader)
	w.misses = make([]miss, w.Rows)
	var err error
	w.Origin, err = packed.SampleOf(entry.Data)
	return w, err
}

// makeHeader reads the whole weight, so it waits for the save.
func (w *weight) makeHeader() (_ []byte, err error) {
	encoding := w.Encoding
	encoding.Checksum, err = packed.ChecksumOf(w.entry.Data)
	return encoding.Header(), err
}

func (w *weight) item() datamap.Item {
	return datamap.Item{Key: packed.KeyPrefix + w.entry.Key, Data: w, Size: w.Bytes()}
}

// ReadAt implements io.ReaderAt, for a caller that stays within the blob.
func (w *weight) ReadAt(dst []byte, offset int64) (int, error) {
	clear(dst)
	header, err := w.header()
	if err != nil {
		return 0, err
	}
	for _, part := range []struct {
		start, size int64
		source      io.ReaderAt
	}{
		{0, packed.HeaderBytes, bytes.NewReader(header)},
		{packed.HeaderBytes, w.ScalesLayout().Bytes(), packed.Rows{Length: w.ScaleBytes(), NewMaker: w.newScaleMaker}},
		{w.LevelsOffset(), w.LevelsLayout().Bytes(), packed.Rows{Length: w.LevelBytes(), NewMaker: w.newLevelMaker}},
	} {
		start, end := max(offset, part.start), min(offset+int64(len(dst)), part.start+part.size)
		if start >= end {
			continue
		}
		if _, err := part.source.ReadAt(dst[start-offset:end-offset], start-part.start); err != nil {
			return 0, err
		}
	}
	return len(dst), nil
}

// row is one thread's buffers.
type row struct {
	*weight
	recipe          recipe
	stored          []byte
	weights, scales []float32
}

func (w *weight) newRow() *row {
	return &row{weight: w, stored: make([]byte, w.Columns*int(w.DType.Size())), weights: w.NewRow(), scales: make([]float32, w.Groups())}
}

// read sets the weights and the scales.
func (r *row) read(number int) error {
	if _, err := r.entry.Data.ReadAt(r.stored, int64(number*len(r.stored))); err != nil {
		return err
	}
	numbers.Widen(r.weights[:r.Columns], r.stored, r.DType)
	if !areFinite(r.weights) {
		return fault.InvalidArgument.Errorf("row %d of %s holds a NaN or an infinity, which no level stands for; "+
			"if that is meant, spare the key with --keep", number, system.Quote(r.entry.Key))
	}
	if err := r.chooseRecipe(); err != nil {
		return err
	}
	r.recipe.chooseScales(r.scales, r.weights)
	return nil
}

func (r *row) chooseRecipe() error {
	switch {
	case r.recipe != nil:
	case r.algorithm == Affine:
		r.recipe = newAffine(r.Encoding)
	default:
		rounds, err := r.hqqRounds()
		if err != nil {
			return err
		}
		r.recipe = newHQQ(r.Encoding, rounds)
	}
	return nil
}

// countRounds reads only as many rows as it takes to know.
func (w *weight) countRounds() (int, error) {
	trial, r := newHQQ(w.Encoding, mostRounds), w.newRow()
	r.recipe = trial
	for number := 0; number < w.Rows && trial.roundsSoFar() < mostRounds; number++ {
		if err := r.read(number); err != nil {
			return 0, err
		}
	}
	return trial.roundsSoFar(), nil
}

func (w *weight) newScaleMaker() packed.RowMaker {
	r := w.newRow()
	return func(dst []byte, number int) error {
		err := r.read(number)
		numbers.Narrow(dst, r.scales, w.DType)
		return err
	}
}

func (w *weight) newLevelMaker() packed.RowMaker {
	r, levels := w.newRow(), w.NewRow()
	return func(dst []byte, number int) error {
		if err := r.read(number); err != nil {
			return err
		}
		r.recipe.setLevels(levels, r.weights, r.scales)
		w.StoreLevels(dst, levels)

		numbers.RoundAll(r.scales, w.DType)
		w.Scale(levels, r.scales)
		// This also finds a scale that is not finite, whose product with any level is not either.
		if !areFinite(levels) {
			return fault.InvalidArgument.Errorf("row %d of %s holds a magnitude of %g, which overflows %v when it is packed; "+
				"if that is meant, spare the key with --keep", number, system.Quote(w.entry.Key), largestMagnitude(r.weights), w.DType)
		}
		w.misses[number] = missOf(levels, r.weights)
		return nil
	}
}

func missOf(expanded, weights []float32) (m miss) {
	for column, weight := range weights {
		difference := float64(expanded[column] - weight)
		m.squares += difference * difference
		m.norm += float64(weight) * float64(weight)
	}
	return m
}

// relativeError is the norm of the difference over that of the weight.
func (w *weight) relativeError() float64 {
	var total miss
	for _, m := range w.misses {
		total.squares += m.squares
		total.norm += m.norm
	}
	if total.norm == 0 {
		return 0
	}
	return math.Sqrt(total.squares / total.norm)
}
