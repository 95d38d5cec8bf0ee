package vector

import "executorch_go/internal/system/generic"

// A product in int8 rounds each line of its factors, along the depth, to levels of one scale. A few large numbers
// would leave the rest no levels, so both factors are first rotated, which spreads those and keeps the product.
const (
	// Rotated is how many steps of the depth are mixed.
	Rotated       = rotatedAtOnce * rotatedAtOnce
	rotatedAtOnce = 8
	highestLevel  = 127
	// leastMagnitude keeps the inverse of a scale finite.
	leastMagnitude = 1e-35
)

// signs are arbitrary. Without them, the rotation would gather the mean of a line into one large number.
var signs = func() Rows {
	const bits uint64 = 0x9e3779b97f4a7c15
	column := Rows{Data: make([]float32, Rotated), Stride: 1}
	for row := range column.Data {
		column.Data[row] = float32(bits>>row&1)*2 - 1
	}
	return column
}()

// WordForm is how levels are packed into 32-bit words.
type WordForm int

// The forms. InPairs is for IntegerPairs, and InQuads is plain int8.
const (
	InPairs WordForm = iota
	InQuads
	wordFormCount
)

// Int8 is the arithmetic that this processor multiplies levels in, and the form that it takes them in.
func Int8() (Arithmetic, WordForm) {
	if active.int8 == IntegerPairs {
		return IntegerPairs, InPairs
	}
	return active.int8, InQuads
}

// Arrange makes some words the right factor of a product.
func (kind Arithmetic) Arrange(words Rows, e Extent) {
	if kind == IntegerOctets {
		even, odd := Rows{Data: words.Data, Stride: 2 * words.Stride}, Rows{Data: words.From(1, 0).Data, Stride: 2 * words.Stride}
		active.interleave.over(even, even, odd, Extent{Rows: e.Rows / 2, Columns: e.Columns}, Padded(e.Columns))
	}
}

// Words is how many a line of some depth takes, once it is padded for the rotation.
func (form WordForm) Words(depth int) int { return generic.RoundUp(depth, Rotated) / (2 << form) }

// Quantize rotates each column of an extent of a, which it spoils, and sets those of words to its levels.
// The first row of scales gets their scales, and the second is spoilt. a needs room for whole rotations.
func (form WordForm) Quantize(words, scales, a Rows, e Extent) {
	depth, columns := generic.RoundUp(e.Rows, Rotated), Padded(e.Columns)
	clear(a.Data[e.Rows*a.Stride : depth*a.Stride])
	largest, inverses := scales.Repeated(), scales.From(1, 0).Repeated()
	clear(largest.Data[:columns])
	stride := a.Stride * floatBytes
	for row := 0; row < depth; row += Rotated {
		block := a.From(row, 0)
		start := block.start(Rotated, columns)
		Multiply.ByRow(block, block, signs, Extent{Rows: Rotated, Columns: columns})
		active.rotate(start, start, start, rotatedAtOnce*stride, 0, stride, rotatedAtOnce, columns)
		active.rotate(start, start, start, stride, 0, rotatedAtOnce*stride, rotatedAtOnce, columns)
		LargerMagnitude.ByElement(largest, block, largest, Extent{Rows: Rotated, Columns: columns})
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
