package vector

import "unsafe"

// depthAtOnce rows of the right factor stay in cache while all rows of the left pass over them.
const depthAtOnce = 256

// gemmRows is the height of the tallest tile, and transposedSide the side of a block that is transposed at once.
const gemmRows, transposedSide = 6, 8

// Factor is the left side of a product. Its rows start Stride numbers apart, and its columns Step.
type Factor struct {
	Data         []float32
	Stride, Step int
}

// Factor is the matrix as a left side.
func (r Rows) Factor() Factor { return Factor{Data: r.Data, Stride: r.Stride, Step: 1} }

// Transposed is the matrix's transpose as a left side.
func (r Rows) Transposed() Factor { return Factor{Data: r.Data, Stride: 1, Step: r.Stride} }

// Arithmetic says what the 32-bit words of a product's factors hold.
type Arithmetic int

// The kinds of arithmetic.
const (
	Floats Arithmetic = iota
	// IntegerPairs has two steps of the depth in a word, each an int16. The sums are int32.
	IntegerPairs
	// IntegerQuads has four, each an int8. So has IntegerOctets, whose right factor is interleaved.
	IntegerQuads
	IntegerOctets
	// OffsetQuads is IntegerQuads with levelOffset added to the left factor's levels, which VNNI takes only unsigned.
	OffsetQuads
	// BFloat16Pairs has two bfloat16. The sums are float32.
	BFloat16Pairs
	arithmeticCount
)

// Product sets an extent of y to a·b, where a has depth columns, and at least one.
func Product(y Rows, a Factor, b Rows, e Extent, depth int) { Floats.product(y, a, b, e, depth, false) }

// AddProduct adds a·b to y.
func AddProduct(y Rows, a Factor, b Rows, e Extent, depth int) {
	Floats.product(y, a, b, e, depth, true)
}

// Product is the function of that name, for a depth in words.
func (kind Arithmetic) Product(y Rows, a Factor, b Rows, e Extent, depth int) {
	kind.product(y, a, b, e, depth, false)
}

// AddProduct is the function of that name, for a depth in words.
func (kind Arithmetic) AddProduct(y Rows, a Factor, b Rows, e Extent, depth int) {
	kind.product(y, a, b, e, depth, true)
}

func (kind Arithmetic) product(y Rows, a Factor, b Rows, e Extent, depth int, adds bool) {
	if e.isEmpty() || depth <= 0 {
		return
	}
	columns := Padded(e.Columns)
	y.start(e.Rows, columns)
	b.start(depth, columns)
	_ = a.Data[(e.Rows-1)*a.Stride+(depth-1)*a.Step]

	tileColumns := active.gemmVectors * active.lanes
	// Only the last tile of a row may be narrower.
	lastColumn := (columns - 1) / tileColumns * tileColumns
	lastVectors := (columns - lastColumn) / active.lanes
	address := func(data []float32, at int) *byte { return (*byte)(unsafe.Pointer(&data[at])) }
	for k := 0; k < depth; k += depthAtOnce {
		for row := 0; row < e.Rows; row += gemmRows {
			tiles := active.gemm[kind][min(gemmRows, e.Rows-row)-1]
			for column := 0; column < columns; column += tileColumns {
				tile := tiles[len(tiles)-1]
				if column == lastColumn {
					tile = tiles[lastVectors-1]
				}
				tile(address(y.Data, row*y.Stride+column), address(a.Data, row*a.Stride+k*a.Step), address(b.Data, k*b.Stride+column),
					y.Stride*floatBytes, a.Stride*floatBytes, a.Step*floatBytes, b.Stride*floatBytes,
					min(depthAtOnce, depth-k), adds || k > 0)
			}
		}
	}
}

// Transpose writes the rows of an extent of a as columns of y.
func Transpose(y, a Rows, e Extent) {
	const side = transposedSide
	rows, columns := e.Rows/side*side, e.Columns/side*side
	for row := 0; row < rows && columns > 0; row += side {
		active.transpose(y.From(0, row).start(columns, side), a.From(row, 0).start(side, columns),
			y.Stride*floatBytes, a.Stride*floatBytes, columns/side)
	}
	for row := range e.Rows {
		first := 0
		if row < rows {
			first = columns
		}
		for column := first; column < e.Columns; column++ {
			*y.At(column, row) = *a.At(row, column)
		}
	}
}
