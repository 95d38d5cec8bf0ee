package vector

import (
	"math"
	"unsafe"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/format/packed"
	"executorch_go/tensor"
)

// addScaled is BLAS's axpy.
func addScaled(sums []float32, factor float32, values []float32) {
	for i, value := range values {
		sums[i] += factor * value
	}
}

// addScaledPairs is that for words of two int16, and sums in int32.
func addScaledPairs(sums []int32, factor int32, values []int32) {
	for i, value := range values {
		sums[i] += int32(int16(factor))*int32(int16(value)) + factor>>16*(value>>16)
	}
}

// addScaledQuads is that for words of four int8.
func addScaledQuads(sums []int32, factor int32, values []int32) {
	for i, value := range values {
		for shift := 0; shift < 32; shift += 8 {
			sums[i] += int32(int8(factor>>shift)) * int32(int8(value>>shift))
		}
	}
}

// addScaledOffsetQuads is that for a factor of four uint8.
func addScaledOffsetQuads(sums []int32, factor int32, values []int32) {
	for i, value := range values {
		for shift := 0; shift < 32; shift += 8 {
			sums[i] += int32(uint8(factor>>shift)) * int32(int8(value>>shift))
		}
	}
}

// octetsTwin puts b back in order, and is then the twin for quads.
func octetsTwin(rows, columns int) gemmRoutine {
	quads := gemmTwin(rows, columns, addScaledQuads)
	return func(y, a, b *byte, yStride, aStride, aStep, bStride, depth int, adds bool) {
		plain := make([]int32, depth*columns)
		for k := range depth {
			for column := range columns {
				within := column % interleavedColumns
				row := at[int32](b, (k/2*2+within/2)*bStride, columns)
				plain[k*columns+column] = row[column-within+within%2*2+k%2]
			}
		}
		quads(y, a, (*byte)(unsafe.Pointer(&plain[0])), yStride, aStride, aStep, columns*floatBytes, depth, adds)
	}
}

// addScaledBFloat16 is that for words of two bfloat16.
func addScaledBFloat16(sums []float32, factor float32, values []float32) {
	halves := func(word float32) (low, high float32) {
		return math.Float32frombits(math.Float32bits(word) << 16), math.Float32frombits(math.Float32bits(word) &^ 0xffff)
	}
	first, second := halves(factor)
	for i, value := range values {
		low, high := halves(value)
		sums[i] += second*high + first*low
	}
}

func dotProduct(a, b []float32) (sum float32) {
	for i, value := range a {
		sum += value * b[i]
	}
	return sum
}

// gemmTwin sets a tile of y to a·b, or adds that to it. Along a row of a, elements are aStep bytes apart.
func gemmTwin[Word any](rows, columns int, addScaled func(sums []Word, factor Word, values []Word)) gemmRoutine {
	return func(y, a, b *byte, yStride, aStride, aStep, bStride, depth int, adds bool) {
		for row := range rows {
			sums := at[Word](y, row*yStride, columns)
			if !adds {
				clear(sums)
			}
			for k := range depth {
				addScaled(sums, at[Word](a, row*aStride+k*aStep, 1)[0], at[Word](b, k*bStride, columns))
			}
		}
	}
}

// dotTwin adds to y the products of rows of x, interleaved by vectors, with DotColumns rows of w.
// Assembly prefetches from two addresses, at the pace at which it reads a row.
func dotTwin(dtype tensor.DType, rows, lanes int) dotRoutine {
	return func(x, w *byte, wStride, vectors int, y *byte, yStride int, _, _ uintptr) {
		interleaved, weights := at[float32](x, 0, vectors*rows*lanes), make([]float32, vectors*lanes)
		for column := range DotColumns {
			widenAt(weights, w, column*wStride, dtype)
			for row := range rows {
				sum := &at[float32](y, row*yStride, DotColumns)[column]
				for vector := range vectors {
					*sum += dotProduct(weights[vector*lanes:][:lanes], interleaved[(vector*rows+row)*lanes:])
				}
			}
		}
	}
}

// axpyTwin adds to y the products of rows of x, interleaved by numbers, with depth rows of w, across some tiles.
// Assembly prefetches some bytes ahead of what it reads.
func axpyTwin(dtype tensor.DType, rows, lanes int) axpyRoutine {
	return func(x, w *byte, wStride, depth int, y *byte, yStride, tiles, _ int) {
		interleaved, weights := at[float32](x, 0, depth*rows), make([]float32, tiles*axpyVectors*lanes)
		for k := range depth {
			widenAt(weights, w, k*wStride, dtype)
			for row := range rows {
				addScaled(at[float32](y, row*yStride, len(weights)), interleaved[k*rows+row], weights)
			}
		}
	}
}

// packedTwins either write a matrix's elements to y, or add to y the products of its rows with one or four of x.
func packedTwins(bits int, dtype tensor.DType) packedRoutines {
	dot := func(xRows int) packedRoutine {
		return packedTwin(bits, dtype, func(y, x *byte, yStride, xStride, row, column int, elements []float32) {
			for xRow := range xRows {
				sum := at[float32](y, xRow*yStride+row*floatBytes, 1)
				sum[0] += dotProduct(elements, at[float32](x, xRow*xStride+column*floatBytes, packed.Block))
			}
		})
	}
	expand := packedTwin(bits, dtype, func(y, _ *byte, yStride, _, row, column int, elements []float32) {
		copy(at[float32](y, row*yStride+column*floatBytes, packed.Block), elements)
	})
	return packedRoutines{expand: expand, dot1: dot(1), dot4: dot(4)}
}

// packedTwin decodes each block of some rows. A row has leaps×leapBlocks + blocks of them, and firstBlocks in its
// first group.
func packedTwin(bits int, dtype tensor.DType, use func(y, x *byte, yStride, xStride, row, column int, elements []float32)) packedRoutine {
	blockBytes := packed.Block * bits / 8
	return func(y, x, levels, scales, zeros, _ *byte, yStride, xStride, levelStride, scaleStride, scaleStep,
		zeroStride, zeroStep, leaps, firstBlocks, groupBlocks, blocks, rows, _ int) {
		elements, scale := make([]float32, packed.Block), make([]float32, 1)
		for row := range rows {
			for block := range leaps*leapBlocks + blocks {
				group := (block + groupBlocks - firstBlocks) / groupBlocks
				widenAt(scale, scales, row*scaleStride+group*scaleStep, dtype)
				zero := at[float32](zeros, row*zeroStride+group*zeroStep, 1)[0]
				for i, level := range at[int8](levels, row*levelStride+block*blockBytes, blockBytes) {
					if bits == 8 {
						elements[i] = (float32(level) - zero) * scale[0]
						continue
					}
					elements[i] = float32(level<<4>>4) * scale[0]
					elements[i+blockBytes] = float32(level>>4) * scale[0]
				}
				numbers.RoundAll(elements, dtype)
				use(y, x, yStride, xStride, row, block*packed.Block, elements)
			}
		}
	}
}
