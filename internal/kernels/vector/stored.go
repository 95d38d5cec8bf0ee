package vector

import (
	"unsafe"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/system"
	"executorch_go/tensor"
)

const halfBytes = 2

// Stored is a matrix in a tensor's memory, at any address. Its rows start Stride elements apart, and its columns Step.
type Stored struct {
	Data         []byte
	DType        tensor.DType
	Stride, Step int
}

// Converts reports whether Load and Store know a dtype.
func Converts(dtype tensor.DType) bool { return numbers.FitsFloat32(dtype) }

// From is the part that starts at an element.
func (m Stored) From(row, column int) Stored {
	m.Data = m.Data[(row*m.Stride+column*m.Step)*int(m.DType.Size()):]
	return m
}

// Transposed exchanges rows and columns.
func (m Stored) Transposed() Stored {
	m.Stride, m.Step = m.Step, m.Stride
	return m
}

func (m Stored) start(rows, columns int) *byte {
	_ = m.Data[((rows-1)*m.Stride+columns)*int(m.DType.Size())-1]
	return &m.Data[0]
}

// ahead is what to prefetch while working through rows of some length: a later row, or a later part of a long one.
func (m Stored) ahead(columns int) *byte {
	const distance = 2048
	size := int(m.DType.Size())
	offset := distance
	if rows := distance / (columns * size); rows > 0 {
		offset = rows * m.Stride * size
	}
	return &m.Data[min(offset, len(m.Data)-1)]
}

func (r Rows) asStored() Stored {
	data := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(r.Data))), len(r.Data)*floatBytes)
	return Stored{Data: data, DType: tensor.Float32, Stride: r.Stride, Step: 1}
}

// InPlace gives a matrix as rows, if it is laid out as those are and an operation on the extent stays inside it.
func (m Stored) InPlace(e Extent) (rows Rows, isUsable bool) {
	count := len(m.Data) / floatBytes
	isInside := (e.Rows-1)*m.Stride+Padded(e.Columns) <= count
	if m.DType != tensor.Float32 || m.Step != 1 || !isInside || system.AddressOf(m.Data)%floatBytes != 0 {
		return Rows{}, false
	}
	return Rows{Data: unsafe.Slice((*float32)(unsafe.Pointer(&m.Data[0])), count), Stride: m.Stride}, true
}

// Load widens an extent of a matrix into y.
func (s *Space) Load(y Rows, from Stored, e Extent) {
	switch {
	case e.isEmpty():
	case from.Step != 1 && from.Stride == 1 && e.Columns > 1:
		s.loadTransposed(y, from.Transposed(), Extent{Rows: e.Columns, Columns: e.Rows})
	case from.DType == tensor.Float32 && wholeColumns(from, e) < e.Columns:
		Copy(y.asStored(), from, e)
	default:
		s.widen(y, from, e)
	}
}

func (s *Space) loadTransposed(y Rows, from Stored, e Extent) {
	s.transposeInParts(y, e, func(staged Rows, row, column int, part Extent) { s.Load(staged, from.From(row, column), part) })
}

// transposeInParts sets y to the transpose of a matrix that load gives parts of.
func (s *Space) transposeInParts(y Rows, e Extent, load func(staged Rows, row, column int, part Extent)) {
	staged := Rows{Data: s.turned[:], Stride: stagedColumns}
	for row := 0; row < e.Rows; row += stagedRows {
		for column := 0; column < e.Columns; column += stagedColumns {
			part := Extent{Rows: min(stagedRows, e.Rows-row), Columns: min(stagedColumns, e.Columns-column)}
			load(staged, row, column, part)
			Transpose(y.From(column, row), staged, part)
		}
	}
}

func (s *Space) widen(y Rows, from Stored, e Extent) {
	convert := active.floats[from.DType].widen
	widenWhole := func(y Rows, from Stored, rows, columns int) {
		stride := from.Stride * int(from.DType.Size())
		convert(y.start(rows, columns), from.start(rows, columns), from.ahead(columns), y.Stride*floatBytes, stride, stride, rows, columns)
	}
	whole := wholeColumns(from, e)
	if whole > 0 {
		widenWhole(y, from, e.Rows, whole)
	}
	s.eachEnd(from.DType, e, whole, func(staged Stored, row, column int, part Extent) {
		Copy(staged, from.From(row, column), part)
		widenWhole(y.From(row, column), staged, part.Rows, Lanes)
	})
}

// Store rounds an extent of a into a matrix, and writes nothing else.
func (s *Space) Store(to Stored, a Rows, e Extent) {
	if e.isEmpty() {
		return
	}
	if to.DType == tensor.Float32 && wholeColumns(to, e) < e.Columns {
		Copy(to, a.asStored(), e)
		return
	}
	convert := active.floats[to.DType].narrow
	narrowWhole := func(to Stored, a Rows, rows, columns int) {
		stride := to.Stride * int(to.DType.Size())
		convert(to.start(rows, columns), a.start(rows, columns), to.ahead(columns), stride, a.Stride*floatBytes, stride, rows, columns)
	}
	whole := wholeColumns(to, e)
	if whole > 0 {
		narrowWhole(to, a, e.Rows, whole)
	}
	s.eachEnd(to.DType, e, whole, func(staged Stored, row, column int, part Extent) {
		narrowWhole(staged, a.From(row, column), part.Rows, Lanes)
		Copy(to.From(row, column), staged, part)
	})
}

// Round sets y to a as a dtype holds it. They are different memory.
func (s *Space) Round(y, a Rows, dtype tensor.DType, e Extent) {
	e.Columns = Padded(e.Columns)
	// The narrow numbers lie in the second half of each row, which widening reaches only after it has read them.
	narrow := y.From(0, e.Columns/2).asStored()
	narrow.DType = dtype
	narrow.Stride *= floatBytes / halfBytes
	s.Store(narrow, a, e)
	s.Load(y, narrow, e)
}

// wholeColumns is how many columns the routines can reach directly.
func wholeColumns(m Stored, e Extent) int {
	if m.Step != 1 {
		return 0
	}
	return e.Columns / Lanes * Lanes
}

// eachEnd visits the other columns, in parts that fit a staging matrix one vector wide.
func (s *Space) eachEnd(dtype tensor.DType, e Extent, whole int, visit func(staged Stored, row, column int, part Extent)) {
	staged := Stored{Data: s.ends[:], DType: dtype, Stride: Lanes, Step: 1}
	for column := whole; column < e.Columns; column += Lanes {
		for row := 0; row < e.Rows; row += stagedRows {
			visit(staged, row, column, Extent{Rows: min(stagedRows, e.Rows-row), Columns: min(Lanes, e.Columns-column)})
		}
	}
}

// Copy needs matrices of one dtype.
func Copy(to, from Stored, e Extent) {
	size := int(from.DType.Size())
	run := 1
	if to.Step == 1 && from.Step == 1 {
		run = e.Columns
	}
	for row := range e.Rows {
		for column := 0; column < e.Columns; column += run {
			target, source := (row*to.Stride+column*to.Step)*size, (row*from.Stride+column*from.Step)*size
			copy(to.Data[target:target+run*size], from.Data[source:source+run*size])
		}
	}
}

// Clear sets an extent of a matrix to zeros.
func Clear(m Stored, e Extent) {
	size := int(m.DType.Size())
	run := 1
	if m.Step == 1 {
		run = e.Columns
	}
	for row := range e.Rows {
		for column := 0; column < e.Columns; column += run {
			clear(m.Data[(row*m.Stride+column*m.Step)*size:][:run*size])
		}
	}
}
