package vector

import (
	"math"

	"executorch_go/internal/system/generic"
)

// A product in int8 rounds each line of its factors, along the depth, to levels of one scale. A few large numbers
// would leave the rest no levels, so both factors are first rotated, which spreads those and keeps the product.
const (
	// Rotated is how many steps of the depth are mixed.
	Rotated       = rotatedAtOnce * rotatedAtOnce
	rotatedAtOnce = 8
	highestLevel  = 127
	levelOffset   = 128
	// leastMagnitude keeps the inverse of a scale finite.
	leastMagnitude = 1e-35
)

// signs are arbitrary. Without them, the rotation would gather the mean of a line into one large number.
var signs = func() Rows {
	const bits uint64 = 0x9e3779b97f4a7c15
	square := Rows{Data: make([]float32, Rotated), Stride: rotatedAtOnce}
	for place := range square.Data {
		square.Data[place] = float32(bits>>place&1)*2 - 1
	}
	return square
}()

// WordForm is how levels are packed into 32-bit words.
type WordForm int

// The forms. InPairs is for IntegerPairs, InQuads is plain int8, and InOffsetQuads is the left factor of OffsetQuads.
const (
	InPairs WordForm = iota
	InQuads
	InOffsetQuads
	wordFormCount
)

// Int8 is the arithmetic that this processor multiplies levels in.
func Int8() Arithmetic { return active.int8 }

// Forms gives those that the arithmetic takes its factors' levels in.
func (kind Arithmetic) Forms() (left, right WordForm) {
	switch kind {
	case IntegerPairs:
		return InPairs, InPairs
	case OffsetQuads:
		return InOffsetQuads, InQuads
	default:
		return InQuads, InQuads
	}
}

// Arrange makes some words the right factor of a product. It sets a row to the integers that its sums must start from.
func (kind Arithmetic) Arrange(words, starts Rows, e Extent) {
	clear(starts.Data[:Padded(e.Columns)])
	switch kind {
	case IntegerOctets:
		even, odd := Rows{Data: words.Data, Stride: 2 * words.Stride}, Rows{Data: words.From(1, 0).Data, Stride: 2 * words.Stride}
		active.interleave.over(even, even, odd, Extent{Rows: e.Rows / 2, Columns: e.Columns}, Padded(e.Columns))
	case OffsetQuads:
		kind.Product(starts, offsetZeros, words, Extent{Rows: 1, Columns: e.Columns}, e.Rows)
		for column, excess := range starts.Data[:e.Columns] {
			starts.Data[column] = math.Float32frombits(-math.Float32bits(excess))
		}
	}
}

// offsetZeros is a left factor of any size whose levels are all 0.
var offsetZeros = Factor{Data: []float32{math.Float32frombits(levelOffset * 0x01010101)}}

func (form WordForm) levelsInWord() int {
	if form == InPairs {
		return 2
	}
	return 4
}

// Words is how many a line of some depth takes, once it is padded for the rotation.
func (form WordForm) Words(depth int) int {
	return generic.RoundUp(depth, Rotated) / form.levelsInWord()
}

// Quantize rotates each column of an extent of a, which it spoils, and sets those of words to its levels.
// The first row of scales gets their scales, and the second is spoilt. a needs room for whole rotations.
func (form WordForm) Quantize(words, scales, a Rows, e Extent) {
	depth, columns := generic.RoundUp(e.Rows, Rotated), Padded(e.Columns)
	clear(a.Data[e.Rows*a.Stride : depth*a.Stride])
	largest, inverses := scales.Repeated(), scales.From(1, 0).Repeated()
	clear(largest.Data[:columns])
	stride := a.Stride * floatBytes
	for row := 0; row < depth; row += Rotated {
		start := a.From(row, 0).start(Rotated, columns)
		active.signAndRotate(start, signs.start(rotatedAtOnce, rotatedAtOnce), start,
			rotatedAtOnce*stride, signs.Stride*floatBytes, stride, rotatedAtOnce, columns)
		active.rotateAndMeasure(start, largest.start(1, columns), start, stride, 0, rotatedAtOnce*stride, rotatedAtOnce, columns)
	}
	for column, magnitude := range largest.Data[:columns] {
		magnitude = max(magnitude, leastMagnitude)
		inverses.Data[column] = highestLevel / magnitude
		// The rotation has made each line that many times longer.
		largest.Data[column] = magnitude / (highestLevel * rotatedAtOnce)
	}
	count := form.Words(depth)
	active.toLevels[form](words.start(count, columns), a.start(depth, columns), inverses.start(1, columns),
		words.Stride*floatBytes, depth/count*stride, 0, count, columns)
}

// Scaling turns the integer sums of a product of levels into numbers.
type Scaling struct {
	OfRows []float32
	// OfColumns and Starts are one row each. Starts is from Arrange.
	OfColumns, Starts Rows
}

// Apply sets y to the scaled integers, or adds those to it.
func (s Scaling) Apply(y, integers Rows, e Extent, adds bool) {
	do, columns := active.rescale, Padded(e.Columns)
	if adds {
		do = active.addRescaled
	}
	ofRows := Rows{Data: s.OfRows, Stride: 1}
	do(y.start(e.Rows, columns), integers.start(e.Rows, columns), ofRows.start(e.Rows, 1), s.Starts.start(1, columns),
		s.OfColumns.start(1, columns), y.Stride*floatBytes, integers.Stride*floatBytes, floatBytes, e.Rows, columns)
}
