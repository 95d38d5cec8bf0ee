package matmul

import (
	"encoding/binary"
	"math"

	"executorch_go/tensor"
)

func (w Weight) stride() int { return w.Columns * int(w.DType.Size()) }

func (w Weight) offset(row, column int) int { return (row*w.Columns + column) * int(w.DType.Size()) }

// at reads one element, for the edges that fill no vector.
func (w Weight) at(row, column int) float32 {
	data := w.Data[w.offset(row, column):]
	switch w.DType {
	case tensor.BFloat16:
		return math.Float32frombits(uint32(binary.LittleEndian.Uint16(data)) << 16)
	case tensor.Float16:
		return widenHalf(binary.LittleEndian.Uint16(data))
	default:
		return math.Float32frombits(binary.LittleEndian.Uint32(data))
	}
}

func widenHalf(half uint16) float32 {
	sign, magnitude := uint32(half&0x8000)<<16, uint32(half&0x7fff)<<13
	if half&0x7c00 == 0x7c00 {
		return math.Float32frombits(sign | 0x7f800000 | magnitude)
	}
	// Scaling moves the exponent's bias from 15 to 127, subnormals included.
	return math.Float32frombits(sign|magnitude) * 0x1p112
}
