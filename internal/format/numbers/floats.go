package numbers

import (
	"encoding/binary"
	"math"

	"github.com/x448/float16"

	"executorch_go/tensor"
)

// FitsFloat32 is true of the dtypes that the functions here take: float32, bfloat16 and float16.
func FitsFloat32(dtype tensor.DType) bool {
	return dtype == tensor.Float32 || dtype == tensor.BFloat16 || dtype == tensor.Float16
}

// Widen fills values from stored elements.
func Widen(values []float32, stored []byte, dtype tensor.DType) {
	switch dtype {
	case tensor.BFloat16:
		for i := range values {
			values[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(stored[2*i:])) << 16)
		}
	case tensor.Float16:
		for i := range values {
			values[i] = float16.Frombits(binary.LittleEndian.Uint16(stored[2*i:])).Float32()
		}
	default:
		for i := range values {
			values[i] = math.Float32frombits(binary.LittleEndian.Uint32(stored[4*i:]))
		}
	}
}

// Narrow stores values, each as the nearest element.
func Narrow(stored []byte, values []float32, dtype tensor.DType) {
	switch dtype {
	case tensor.BFloat16:
		for i, value := range values {
			if math.IsNaN(float64(value)) {
				value = float32(math.NaN())
			}
			binary.LittleEndian.PutUint16(stored[2*i:], uint16(nearestBFloat16(value)>>16))
		}
	case tensor.Float16:
		for i, value := range values {
			binary.LittleEndian.PutUint16(stored[2*i:], float16.Fromfloat32(value).Bits())
		}
	default:
		for i, value := range values {
			binary.LittleEndian.PutUint32(stored[4*i:], math.Float32bits(value))
		}
	}
}

// RoundAll replaces each value by the nearest that a dtype holds.
func RoundAll(values []float32, dtype tensor.DType) {
	switch dtype {
	case tensor.BFloat16:
		for i, value := range values {
			values[i] = math.Float32frombits(nearestBFloat16(value))
		}
	case tensor.Float16:
		for i, value := range values {
			values[i] = float16.Fromfloat32(value).Float32()
		}
	}
}

// nearestBFloat16 gives the bits of a float32. A tie goes up only from an odd number.
// A NaN stays one if its low half is zero, as any that arithmetic on bfloat16 numbers gives is.
func nearestBFloat16(value float32) uint32 {
	bits := math.Float32bits(value)
	return (bits + 0x7fff + bits>>16&1) &^ 0xffff
}
