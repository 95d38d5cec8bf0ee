package vector

import "executorch_go/tensor"

// These make the factors of a product of Floats or BFloat16Pairs. With Floats, a matrix is its own words.

// Words is how many some steps of the depth take.
func (kind Arithmetic) Words(depth int) int {
	if kind == Floats {
		return depth
	}
	return (depth + 1) / 2
}

// Room is memory for a factor's words, if it needs any.
func (kind Arithmetic) Room(s *Space, rows, columns int) Rows {
	if kind == Floats {
		return Rows{}
	}
	return s.Rows(rows, columns)
}

// Down gives the words of a matrix whose depth runs down its columns.
func (kind Arithmetic) Down(room, a Rows, e Extent) Rows {
	if kind == Floats {
		return a
	}
	pairs := Extent{Rows: e.Rows / 2, Columns: e.Columns}
	even := Rows{Data: a.Data, Stride: 2 * a.Stride}
	if pairs.Rows > 0 {
		active.pairRows.over(room, even, Rows{Data: a.From(1, 0).Data, Stride: even.Stride}, pairs, Padded(e.Columns))
	}
	if e.Rows%2 == 1 {
		last := room.From(pairs.Rows, 0)
		clear(last.Data[:Padded(e.Columns)])
		active.pairRows.over(last, a.From(e.Rows-1, 0), last, Extent{Rows: 1, Columns: e.Columns}, Padded(e.Columns))
	}
	return room
}

// Along gives the words of a matrix whose depth runs along its rows.
func (kind Arithmetic) Along(s *Space, room, a Rows, e Extent) Rows {
	if kind == Floats {
		return a
	}
	halves := Stored{Data: room.asStored().Data, DType: tensor.BFloat16, Stride: 2 * room.Stride, Step: 1}
	s.Store(halves, a, Extent{Rows: e.Rows, Columns: Padded(e.Columns)})
	if e.Columns%2 == 1 {
		Clear(halves.From(0, e.Columns), Extent{Rows: e.Rows, Columns: 1})
	}
	return room
}

// AsPairs gives a matrix of bfloat16 as its own words, if it is laid out as those are.
func (m Stored) AsPairs(depth int) (words Rows, isUsable bool) {
	if m.DType != tensor.BFloat16 || m.Step != 1 || m.Stride%2 != 0 || depth%2 != 0 {
		return Rows{}, false
	}
	return Stored{Data: m.Data, DType: tensor.Float32, Stride: m.Stride / 2, Step: 1}.InPlace(Extent{Rows: 1})
}
