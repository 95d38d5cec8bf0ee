package vector

import (
	"encoding/binary"
	"sync"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/system/generic"
	"executorch_go/tensor"
)

// Packed is a matrix whose elements are (level - zero) × scale, rounded to the dtype of the scales.
// Its parts start at a multiple of packed.Block columns, and rows of floats beside it are padded to that.
type Packed struct {
	// Levels has a Step of 1, and holds 4-bit ones as package packed does.
	Levels Stored
	// Scales has a column for each group, and so has Zeros, in float32. Only 8-bit levels have zeros.
	Scales, Zeros Stored
	Bits          int
	// Group is a multiple of packed.Block, or else all the columns.
	Group int
}

// Part is a rectangle of a matrix.
type Part struct {
	Row, Column int
	Extent
	// Ahead is the distance to the row that will be read soon after each.
	Ahead int
}

// InBlocks rounds a number of columns up to whole blocks.
func InBlocks(columns int) int { return generic.RoundUp(columns, packed.Block) }

// NoZeros is the Zeros of a matrix that has none.
var NoZeros = Stored{Data: make([]byte, floatBytes), DType: tensor.Float32}

func (m *Packed) routines() packedRoutines {
	if m.Bits == 4 {
		return active.floats[m.Scales.DType].int4
	}
	return active.floats[m.Scales.DType].int8
}

// Expand sets y to a part of a matrix.
func (s *Space) Expand(y Rows, m *Packed, part Part) {
	expand := m.routines().expand
	s.eachInBlocks(m, part, func(levels Stored, piece Part) {
		target := y.From(piece.Row-part.Row, piece.Column-part.Column).start(piece.Rows, piece.Columns)
		m.run(expand, levels, piece, floats{start: target, stride: y.Stride}, floats{})
	})
}

// ExpandTransposed sets y to the transpose of a part.
func (s *Space) ExpandTransposed(y Rows, m *Packed, part Part) {
	s.transposeInParts(y, part.Extent, func(staged Rows, row, column int, e Extent) {
		s.Expand(staged, m, Part{Row: part.Row + row, Column: part.Column + column, Extent: e, Ahead: part.Ahead})
	})
}

const dotRows = 4

// DotRows rounds a number of rows up to those that AddPackedDots may work on.
func DotRows(rows int) int { return generic.RoundUp(rows, dotRows) }

// AddPackedDots adds to y the product of some rows of x with the transpose of a part. The padding of x must be zeros.
// Both need room for DotRows of those rows.
func (s *Space) AddPackedDots(y, x Rows, xRows int, m *Packed, part Part) {
	routines := m.routines()
	s.eachInBlocks(m, part, func(levels Stored, piece Part) {
		for first := 0; first < xRows; first += dotRows {
			dot, count := routines.dot4, dotRows
			if xRows-first == 1 {
				dot, count = routines.dot1, 1
			}
			target := y.From(first, piece.Row-part.Row).start(count, piece.Rows)
			source := x.From(first, piece.Column-part.Column).start(count, piece.Columns)
			m.run(dot, levels, piece, floats{start: target, stride: y.Stride}, floats{start: source, stride: x.Stride})
		}
	})
}

// eachInBlocks visits pieces of whole blocks, with their levels. Those of a last, short block are copied and padded.
func (s *Space) eachInBlocks(m *Packed, part Part, visit func(levels Stored, piece Part)) {
	if part.isEmpty() {
		return
	}
	whole := part
	whole.Columns = part.Columns / packed.Block * packed.Block
	if m.Bits == 4 {
		// These are stored padded.
		whole.Columns = InBlocks(part.Columns)
	}
	if whole.Columns > 0 {
		visit(m.Levels.From(part.Row, part.Column*m.Bits/8), whole)
	}
	staged := Stored{Data: s.ends[:], DType: m.Levels.DType, Stride: packed.Block, Step: 1}
	for row := 0; row < part.Rows && whole.Columns < part.Columns; row += stagedRows {
		end := Part{Row: part.Row + row, Column: part.Column + whole.Columns}
		end.Extent = Extent{Rows: min(stagedRows, part.Rows-row), Columns: packed.Block}
		clear(staged.Data)
		Copy(staged, m.Levels.From(end.Row, end.Column), Extent{Rows: end.Rows, Columns: part.Columns - whole.Columns})
		visit(staged, end)
	}
}

type floats struct {
	start  *byte
	stride int
}

func (m *Packed) run(routine packedRoutine, levels Stored, piece Part, y, x floats) {
	groupBlocks := InBlocks(m.Group) / packed.Block
	firstBlock, blocks := piece.Column/packed.Block, piece.Columns/packed.Block
	firstGroup, lastGroup := firstBlock/groupBlocks, (firstBlock+blocks-1)/groupBlocks
	startOf := func(values Stored) *byte {
		return values.From(piece.Row, firstGroup).start(piece.Rows, (lastGroup-firstGroup)*values.Step+1)
	}
	scaleBytes := int(m.Scales.DType.Size())
	var tables *byte
	if m.Bits == 4 && active.lanes == nibbleCount {
		tables = nibbleTables[m.Scales.DType]().start(1, nibbleCount)
	}
	leaps := 0
	if m.Bits == 4 && groupBlocks == 1 && m.Scales.Step == 1 {
		leaps = blocks / leapBlocks
	}
	routine(y.start, x.start, levels.start(piece.Rows, piece.Columns*m.Bits/8), startOf(m.Scales), startOf(m.Zeros), tables,
		y.stride*floatBytes, x.stride*floatBytes, levels.Stride,
		m.Scales.Stride*scaleBytes, m.Scales.Step*scaleBytes, m.Zeros.Stride*floatBytes, m.Zeros.Step*floatBytes,
		leaps, groupBlocks-firstBlock%groupBlocks, groupBlocks, blocks-leaps*leapBlocks, piece.Rows, piece.Ahead)
}

const leapBlocks, nibbleCount = 4, 16

// nibbleTables has a row of the elements that nibbles stand for under each 16-bit scale, by its bits. That is 4 MiB,
// of which a matrix reads some KiB. For float32 it has only the levels.
var nibbleTables = map[tensor.DType]func() Rows{
	tensor.Float32:  sync.OnceValue(func() Rows { return nibbleTable([]float32{1}, tensor.Float32) }),
	tensor.BFloat16: sync.OnceValue(func() Rows { return nibbleTable(everyNumber(tensor.BFloat16), tensor.BFloat16) }),
	tensor.Float16:  sync.OnceValue(func() Rows { return nibbleTable(everyNumber(tensor.Float16), tensor.Float16) }),
}

func everyNumber(dtype tensor.DType) []float32 {
	all := make([]float32, 1<<16)
	stored := make([]byte, 0, halfBytes*len(all))
	for bits := range all {
		stored = binary.LittleEndian.AppendUint16(stored, uint16(bits))
	}
	numbers.Widen(all, stored, dtype)
	return all
}

func nibbleTable(scales []float32, dtype tensor.DType) Rows {
	table := Rows{Data: aligned(len(scales) * nibbleCount), Stride: nibbleCount}
	for row, scale := range scales {
		for nibble := range nibbleCount {
			*table.At(row, nibble) = float32(int8(nibble<<4)>>4) * scale
		}
	}
	numbers.RoundAll(table.Data, dtype)
	return table
}
