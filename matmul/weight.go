package matmul

import (
	"encoding/binary"
	"math"

	"github.com/x448/float16"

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
		return float16.Frombits(binary.LittleEndian.Uint16(data)).Float32()
	default:
		return math.Float32frombits(binary.LittleEndian.Uint32(data))
	}
}
