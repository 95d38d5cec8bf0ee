package schema

import (
	flatbuffers "github.com/google/flatbuffers/go"

	"executorch_go/internal/system"
	"executorch_go/tensor"
)

// Collect reads a vector through its generated accessor.
func Collect[T any](length int, item func(int) T) []T {
	items := make([]T, length)
	for i := range items {
		items[i] = item(i)
	}
	return items
}

// Ints is Collect for indices.
func Ints[T int32 | int64 | byte](length int, item func(int) T) []int {
	return Collect(length, func(i int) int { return int(item(i)) })
}

// Shaped is any table that describes a tensor.
type Shaped interface {
	Dtype() int8
	Sizes(int) int32
	SizesLength() int
	DimOrder(int) byte
	DimOrderLength() int
}

// Layout reads and checks a table's layout.
func Layout(table Shaped) (tensor.Layout, error) {
	layout := tensor.Layout{
		DType:    tensor.DType(table.Dtype()),
		Sizes:    Collect(table.SizesLength(), func(i int) int64 { return int64(table.Sizes(i)) }),
		DimOrder: Ints(table.DimOrderLength(), table.DimOrder),
	}
	return layout, layout.Check()
}

// Member views the table of a union as one of its members.
func Member[T any, P interface {
	*T
	Init([]byte, flatbuffers.UOffsetT)
}](table flatbuffers.Table) P {
	member := P(new(T))
	member.Init(table.Bytes, table.Pos)
	return member
}

// OffsetIn is where a byte vector that an accessor returned starts in its buffer.
func OffsetIn(buffer, vector []byte) int64 {
	if len(vector) == 0 {
		return 0
	}
	return int64(system.AddressOf(vector) - system.AddressOf(buffer))
}

// Vector writes items of the given width with a builder's Prepend method.
func Vector[T any](builder *flatbuffers.Builder, width int, items []T, prepend func(T)) flatbuffers.UOffsetT {
	builder.StartVector(width, len(items), width)
	for i := len(items) - 1; i >= 0; i-- {
		prepend(items[i])
	}
	return builder.EndVector(len(items))
}
