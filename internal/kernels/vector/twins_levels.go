package vector

import "math"

// rotateGroup applies Hadamard's transform in place, to eight rows that lie step bytes apart.
func rotateGroup(y *byte, offset, step, columns int) {
	for distance := 1; distance < rotatedAtOnce; distance *= 2 {
		for row := range rotatedAtOnce {
			if row&distance != 0 {
				continue
			}
			upper, lower := at[float32](y, offset+row*step, columns), at[float32](y, offset+(row+distance)*step, columns)
			for i := range upper {
				upper[i], lower[i] = upper[i]+lower[i], upper[i]-lower[i]
			}
		}
	}
}

// signAndRotateTwin multiplies the rows of each group by a row of a, and then rotates them.
func signAndRotateTwin(y, a, _ *byte, yStride, aStride, step, groups, columns int) {
	for group := range groups {
		for row, sign := range at[float32](a, group*aStride, rotatedAtOnce) {
			values := at[float32](y, group*yStride+row*step, columns)
			for i := range values {
				values[i] *= sign
			}
		}
		rotateGroup(y, group*yStride, step, columns)
	}
}

// rotateAndMeasureTwin rotates each group, and raises a row of a to the largest magnitudes. It keeps a NaN.
func rotateAndMeasureTwin(y, a, _ *byte, yStride, aStride, step, groups, columns int) {
	for group := range groups {
		rotateGroup(y, group*yStride, step, columns)
		largest := at[int32](a, group*aStride, columns)
		for row := range rotatedAtOnce {
			for i, bits := range at[int32](y, group*yStride+row*step, columns) {
				largest[i] = max(largest[i], bits&math.MaxInt32)
			}
		}
	}
}

// toLevelsTwin rounds count rows of a, times b, and packs them into a row of words, the first in the lowest bits.
func toLevelsTwin(count int, offset int32) routine {
	bits := 32 / count
	return func(y, a, b *byte, yStride, aStride, _, rows, columns int) {
		factors := at[float32](b, 0, columns)
		for row := range rows {
			words := at[uint32](y, row*yStride, columns)
			clear(words)
			for part := range count {
				for i, value := range at[float32](a, row*aStride+part*aStride/count, columns) {
					level := offset + int32(math.RoundToEven(float64(value*factors[i])))
					words[i] |= uint32(level) & (1<<bits - 1) << (part * bits)
				}
			}
		}
	}
}

// rescaleTwin does as Scaling.Apply says.
func rescaleTwin(adds bool) rescaleRoutine {
	return func(y, a, b, starts, scales *byte, yStride, aStride, bStride, rows, columns int) {
		firsts, ofColumns := at[int32](starts, 0, columns), at[float32](scales, 0, columns)
		for row := range rows {
			sums, ofRow := at[float32](y, row*yStride, columns), at[float32](b, row*bStride, 1)[0]
			for i, integer := range at[int32](a, row*aStride, columns) {
				// The conversion keeps a compiler from fusing this with the sum.
				scaled := float32(float32(integer+firsts[i]) * ofColumns[i] * ofRow)
				if adds {
					scaled += sums[i]
				}
				sums[i] = scaled
			}
		}
	}
}
