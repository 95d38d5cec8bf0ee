package vector

import (
	"math"
	"unsafe"

	"executorch_go/internal/format/numbers"
	"executorch_go/tensor"
)

// twins is a table of plain Go, whose routines take the same operands as the assembly of some geometry.
func twins(g geometry) *table {
	t := &table{geometry: g, transpose: transposeTwin, floats: map[tensor.DType]*floatRoutines{}}
	for op, apply := range binaryTwins {
		t.byElement[op] = binaryTwin(apply, 1)
		t.byRow[op] = binaryTwin(apply, 0)
	}
	for op, apply := range unaryTwins {
		t.unary[op] = binaryTwin(func(a, _ float32) float32 { return float32(apply(float64(a))) }, 0)
	}
	t.pairRows = binaryTwin(pairOf, 1)
	t.interleave = interleaveTwin
	t.int8 = IntegerQuads
	t.signAndRotate, t.rotateAndMeasure = signAndRotateTwin, rotateAndMeasureTwin
	t.rescale, t.addRescaled = rescaleTwin(false), rescaleTwin(true)
	t.toLevels = [wordFormCount]routine{InPairs: toLevelsTwin(2, 0), InQuads: toLevelsTwin(4, 0), InOffsetQuads: toLevelsTwin(4, levelOffset)}
	t.sum = reductionTwin(binaryTwins[Add])
	t.largest = reductionTwin(binaryTwins[Larger])
	for row := range gemmRows {
		for vector := range g.gemmVectors {
			rows, columns := row+1, (vector+1)*g.lanes
			for kind, twin := range [arithmeticCount]gemmRoutine{
				Floats:        gemmTwin(rows, columns, addScaled),
				IntegerPairs:  gemmTwin(rows, columns, addScaledPairs),
				IntegerQuads:  gemmTwin(rows, columns, addScaledQuads),
				IntegerOctets: octetsTwin(rows, columns),
				OffsetQuads:   gemmTwin(rows, columns, addScaledOffsetQuads),
				BFloat16Pairs: gemmTwin(rows, columns, addScaledBFloat16),
			} {
				t.gemm[kind][row] = append(t.gemm[kind][row], twin)
			}
		}
	}
	for _, dtype := range []tensor.DType{tensor.Float32, tensor.BFloat16, tensor.Float16} {
		f := &floatRoutines{widen: widenTwin(dtype), narrow: narrowTwin(dtype), int4: packedTwins(4, dtype), int8: packedTwins(8, dtype)}
		for row := range g.gemvRows {
			f.dot = append(f.dot, dotTwin(dtype, row+1, g.lanes))
			f.axpy = append(f.axpy, axpyTwin(dtype, row+1, g.lanes))
		}
		t.floats[dtype] = f
	}
	return t
}

// at views count elements, some bytes past an address.
func at[T any](base *byte, offset, count int) []T {
	return unsafe.Slice((*T)(unsafe.Add(unsafe.Pointer(base), offset)), count)
}

// widenAt fills values from elements of a dtype.
func widenAt(values []float32, base *byte, offset int, dtype tensor.DType) {
	numbers.Widen(values, at[byte](base, offset, len(values)*int(dtype.Size())), dtype)
}

var binaryTwins = [binaryCount]func(a, b float32) float32{
	Add:          func(a, b float32) float32 { return a + b },
	Subtract:     func(a, b float32) float32 { return a - b },
	SubtractFrom: func(a, b float32) float32 { return b - a },
	Multiply:     func(a, b float32) float32 { return a * b },
	Divide:       func(a, b float32) float32 { return a / b },
	DivideInto:   func(a, b float32) float32 { return b / a },
	Second:       func(_, b float32) float32 { return b },
	Larger: func(a, b float32) float32 {
		if a > b {
			return a
		}
		return b
	},
}

var unaryTwins = [unaryCount]func(float64) float64{
	Exp:     math.Exp,
	Sigmoid: func(x float64) float64 { return 1 / (1 + math.Exp(-x)) },
	Tanh:    math.Tanh,
	Sqrt:    math.Sqrt,
}

// binaryTwin moves along a row of b by bStep numbers for each one of a.
func binaryTwin(apply func(a, b float32) float32, bStep int) routine {
	return func(y, a, b *byte, yStride, aStride, bStride, rows, columns int) {
		for row := range rows {
			results := at[float32](y, row*yStride, columns)
			seconds := at[float32](b, row*bStride, (columns-1)*bStep+1)
			// A result may replace this number.
			second := seconds[0]
			for column, first := range at[float32](a, row*aStride, columns) {
				if bStep != 0 {
					second = seconds[column]
				}
				results[column] = apply(first, second)
			}
		}
	}
}

// reductionTwin combines each row of a with the first number in that row of y.
func reductionTwin(combine func(a, b float32) float32) routine {
	return func(y, a, _ *byte, yStride, aStride, _, rows, columns int) {
		for row := range rows {
			values, total := at[float32](a, row*aStride, columns), at[float32](y, row*yStride, 1)
			part := values[0]
			for _, value := range values[1:] {
				part = combine(part, value)
			}
			total[0] = combine(part, total[0])
		}
	}
}

func widenTwin(dtype tensor.DType) routine {
	return func(y, a, _ *byte, yStride, aStride, _, rows, columns int) {
		for row := range rows {
			widenAt(at[float32](y, row*yStride, columns), a, row*aStride, dtype)
		}
	}
}

func narrowTwin(dtype tensor.DType) routine {
	return func(y, a, _ *byte, yStride, aStride, _, rows, columns int) {
		for row := range rows {
			numbers.Narrow(at[byte](y, row*yStride, columns*int(dtype.Size())), at[float32](a, row*aStride, columns), dtype)
		}
	}
}

// transposeTwin writes the rows of some square blocks of a, which lie side by side, as columns of y.
func transposeTwin(y, a *byte, yStride, aStride, blocks int) {
	for row := range transposedSide {
		for column, value := range at[float32](a, row*aStride, blocks*transposedSide) {
			at[float32](y, column*yStride, transposedSide)[row] = value
		}
	}
}

// pairOf rounds ties away from zero. That keeps each NaN that arithmetic on 16-bit numbers can make.
func pairOf(low, high float32) float32 {
	const half = 0x8000
	return math.Float32frombits((math.Float32bits(low)+half)>>16 | (math.Float32bits(high)+half)&^0xffff)
}

// interleavedColumns of two rows of words are mixed: the first row then has both words of the first half of them.
const interleavedColumns = 4

func interleaveTwin(y, _, b *byte, yStride, _, bStride, rows, columns int) {
	for row := range rows {
		for column := 0; column < columns; column += interleavedColumns {
			upper := at[uint32](y, row*yStride+column*floatBytes, interleavedColumns)
			lower := at[uint32](b, row*bStride+column*floatBytes, interleavedColumns)
			mixed := []uint32{upper[0], lower[0], upper[1], lower[1], upper[2], lower[2], upper[3], lower[3]}
			copy(upper, mixed)
			copy(lower, mixed[interleavedColumns:])
		}
	}
}
