package numbers

import (
	"encoding/binary"
	"math"
	"strings"

	"executorch_go/tensor"
)

// Parts is how many numbers an element has: two for a complex dtype, and else one.
func Parts(dtype tensor.DType) int {
	if strings.HasPrefix(dtype.String(), "complex") {
		return 2
	}
	return 1
}

// Decode fills values from stored elements of any dtype. A quantized or opaque one gives its integers.
func Decode(values []float64, stored []byte, dtype tensor.DType) {
	decode, width := decoderOf(dtype), int(dtype.Size())/Parts(dtype)
	for i := range values {
		values[i] = decode(stored[i*width:])
	}
}

func decoderOf(dtype tensor.DType) func(element []byte) float64 {
	order := binary.LittleEndian
	switch name := dtype.String(); name {
	case "float16", "complex32":
		return decodeFloat16
	case "bfloat16":
		return decodeBFloat16
	case "float32", "complex64":
		return decodeFloat32
	case "float64", "complex128":
		return decodeFloat64
	case "float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz":
		return float8Formats[name].decode
	case "int8", "qint8":
		return func(element []byte) float64 { return float64(int8(element[0])) }
	case "int16":
		return func(element []byte) float64 { return float64(int16(order.Uint16(element))) }
	case "int32", "qint32":
		return func(element []byte) float64 { return float64(int32(order.Uint32(element))) }
	case "int64":
		return decodeInt64
	case "uint16", "bits16":
		return func(element []byte) float64 { return float64(order.Uint16(element)) }
	case "uint32":
		return func(element []byte) float64 { return float64(order.Uint32(element)) }
	case "uint64":
		return func(element []byte) float64 { return float64(order.Uint64(element)) }
	default:
		return func(element []byte) float64 { return float64(element[0]) }
	}
}

type float8 struct {
	fractionBits, bias int
	// largest is the code of the largest finite number. infinity is 0 if the format has none.
	largest, infinity byte
	// A format with no negative zero uses that code for NaN.
	hasNegativeZero bool
}

var float8Formats = map[string]float8{
	"float8_e5m2":     {fractionBits: 2, bias: 15, largest: 0x7b, infinity: 0x7c, hasNegativeZero: true},
	"float8_e4m3fn":   {fractionBits: 3, bias: 7, largest: 0x7e, hasNegativeZero: true},
	"float8_e5m2fnuz": {fractionBits: 2, bias: 16, largest: 0x7f},
	"float8_e4m3fnuz": {fractionBits: 3, bias: 8, largest: 0x7f},
}

func (f float8) decode(element []byte) float64 {
	const signBit = 0x80
	code, sign := element[0]&^signBit, 1.0
	if element[0]&signBit != 0 {
		sign = -1
	}
	switch {
	case code > f.largest && code == f.infinity:
		return math.Inf(int(sign))
	case code > f.largest, element[0] == signBit && !f.hasNegativeZero:
		return math.NaN()
	}
	exponent, fraction := int(code)>>f.fractionBits, int(code)&(1<<f.fractionBits-1)
	if exponent > 0 {
		fraction += 1 << f.fractionBits
	}
	return sign * math.Ldexp(float64(fraction), max(exponent, 1)-f.bias-f.fractionBits)
}
