// Package numbers reads the values of stored tensors, for the few decisions at load that depend on them.
package numbers

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/x448/float16"

	"executorch_go/internal/format/container"
	"executorch_go/loader"
	"executorch_go/tensor"
)

type format struct {
	decode func(element []byte) float64
	// epsilon is the gap between 1 and the next number, and tiny the gap next to 0.
	epsilon, tiny float64
	largest       float64
}

var formats = map[tensor.DType]format{
	tensor.Float16:  {decode: decodeFloat16, epsilon: 0x1p-10, tiny: 0x1p-24, largest: 65504},
	tensor.BFloat16: {decode: decodeBFloat16, epsilon: 0x1p-7, largest: math.MaxFloat32},
	tensor.Float32:  {decode: decodeFloat32, epsilon: 0x1p-23, largest: math.MaxFloat32},
	tensor.Float64:  {decode: decodeFloat64, epsilon: 0x1p-52},
	tensor.Int64:    {decode: decodeInt64},
}

func decodeFloat16(element []byte) float64 {
	return float64(float16.Frombits(binary.LittleEndian.Uint16(element)).Float32())
}

func decodeBFloat16(element []byte) float64 {
	return float64(math.Float32frombits(uint32(binary.LittleEndian.Uint16(element)) << 16))
}

func decodeFloat32(element []byte) float64 {
	return float64(math.Float32frombits(binary.LittleEndian.Uint32(element)))
}

func decodeFloat64(element []byte) float64 {
	return math.Float64frombits(binary.LittleEndian.Uint64(element))
}

func decodeInt64(element []byte) float64 { return float64(int64(binary.LittleEndian.Uint64(element))) }

// Epsilon is the gap between 1 and the next number of a floating dtype. It is 0 for any other.
func Epsilon(dtype tensor.DType) float64 { return formats[dtype].epsilon }

// Round gives a number as a floating dtype holds it.
func Round(number float64, dtype tensor.DType) float64 {
	format := formats[dtype]
	if format.epsilon == 0 || dtype == tensor.Float64 {
		return number
	}
	number = float64(float32(number))
	if number == 0 || math.IsInf(number, 0) {
		return number
	}
	_, exponent := math.Frexp(number)
	gap := max(math.Ldexp(format.epsilon, exponent-1), format.tiny)
	rounded := math.RoundToEven(number/gap) * gap
	if math.Abs(rounded) > format.largest {
		return math.Copysign(math.Inf(1), number)
	}
	return rounded
}

// First reads the first element of a tensor that has one. It is NaN for a dtype that is not read here.
func First(stored loader.Range, dtype tensor.DType) (float64, error) {
	format, known := formats[dtype]
	if !known {
		return math.NaN(), nil
	}
	element := make([]byte, dtype.Size())
	_, err := stored.ReadAt(element, 0)
	return format.decode(element), err
}

// SameBytes reports whether two ranges hold the same.
func SameBytes(a, b loader.Range) (bool, error) {
	if a == b || a.Size != b.Size || a.Size == 0 {
		return a.Size == b.Size, nil
	}
	return compare(a, b, bytes.Equal)
}

// RoundsTo reports whether a tensor, converted to another's dtype, is that other. Both have the same shape and order.
func RoundsTo(given loader.Range, givenType tensor.DType, stored loader.Range, storedType tensor.DType) (bool, error) {
	if givenType == storedType {
		return SameBytes(given, stored)
	}
	from, to := formats[givenType], formats[storedType]
	if from.epsilon == 0 || to.epsilon == 0 {
		return false, nil
	}
	return compare(given, stored, func(givenBytes, storedBytes []byte) bool {
		for ; len(givenBytes) > 0; givenBytes, storedBytes = givenBytes[givenType.Size():], storedBytes[storedType.Size():] {
			value, rounded := from.decode(givenBytes), to.decode(storedBytes)
			isNear := math.Abs(value-rounded) <= max(to.epsilon*math.Abs(rounded), to.tiny)/2
			if !isNear {
				return false
			}
		}
		return true
	})
}

func compare(a, b loader.Range, same func(a, b []byte) bool) (result bool, err error) {
	err = container.Decode(a, uint64(a.Size), func(first []byte) error {
		return container.Decode(b, uint64(b.Size), func(second []byte) error {
			result = same(first, second)
			return nil
		})
	})
	return result, err
}
