package vector

import (
	"math"
	"math/rand/v2"
	"testing"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/format/packed"
	"executorch_go/tensor"
)

// example is a packed matrix, with its elements as package packed works them out.
type example struct {
	Packed
	packed.Encoding
	elements [][]float32
}

func newExample(e packed.Encoding, levelAt func(row, column int) int, scaleAt func(row, group int) float32, zero float32) *example {
	x := &example{Encoding: e, Packed: Packed{Bits: e.Bits, Group: e.Group}}
	x.Levels = Stored{Data: make([]byte, e.Rows*e.LevelBytes()), DType: tensor.Int8, Stride: e.LevelBytes(), Step: 1}
	x.Scales = Stored{Data: make([]byte, e.Rows*e.ScaleBytes()), DType: e.DType, Stride: e.Groups(), Step: 1}
	x.Zeros = Stored{Data: make([]byte, floatBytes), DType: tensor.Float32}
	numbers.Narrow(x.Zeros.Data, []float32{zero}, tensor.Float32)
	for row := range e.Rows {
		levels, scales := e.NewRow(), make([]float32, e.Groups())
		for column := range e.Columns {
			levels[column] = float32(levelAt(row, column))
		}
		for group := range scales {
			scales[group] = scaleAt(row, group)
		}
		numbers.RoundAll(scales, e.DType)
		numbers.Narrow(x.Scales.From(row, 0).Data, scales, e.DType)
		e.StoreLevels(x.Levels.From(row, 0).Data, levels)
		for column := range e.Columns {
			levels[column] -= zero
		}
		e.Scale(levels, scales)
		x.elements = append(x.elements, levels)
	}
	return x
}

func eachPacking(visit func(bits int, dtype tensor.DType)) {
	for _, bits := range []int{4, 8} {
		for _, dtype := range dtypes {
			visit(bits, dtype)
		}
	}
}

func TestEveryLevelTimesEveryFractionIsRoundedAsTheDTypeDoes(t *testing.T) {
	onEachISA(t, func(t *testing.T, s *Space) {
		eachPacking(func(bits int, dtype tensor.DType) {
			e := packed.Encoding{Bits: bits, DType: dtype, Rows: 2048, Columns: 256, Group: 256}
			zero := float32(bits/8) * 127
			// The first half are subnormal in float16.
			x := newExample(e, func(_, column int) int { return column%(1<<bits) - 1<<(bits-1) },
				func(row, _ int) float32 { return float32(row) * 0x1p-24 }, zero)
			whole := Extent{Rows: e.Rows, Columns: e.Columns}
			y := s.Rows(e.Rows, e.Columns)
			s.Expand(y, &x.Packed, Part{Extent: whole})
			what := e.String() + " " + dtype.String()
			each(whole, func(row, column int) {
				expect(t, what, *y.At(row, column), float64(x.elements[row][column]), 0)
			})
		})
	})
}

func TestPartsOfPackedMatrices(t *testing.T) {
	onEachISA(t, func(t *testing.T, s *Space) {
		eachPacking(func(bits int, dtype tensor.DType) {
			for _, size := range []struct{ columns, group int }{{1, 1}, {32, 32}, {75, 32}, {300, 32}, {75, 75}, {230, 96}, {256, 128}} {
				e := packed.Encoding{Bits: bits, DType: dtype, Rows: 70, Columns: size.columns, Group: size.group}
				x := newExample(e, func(_, _ int) int { return rand.IntN(1<<bits) - 1<<(bits-1) },
					func(_, _ int) float32 { return rand.Float32() / 64 }, float32(bits/8*3))
				for column := 0; column < e.Columns; column += packed.Block {
					checkPart(t, s, x, Part{Row: 3, Column: column, Extent: Extent{Rows: 67, Columns: e.Columns - column}, Ahead: 9})
				}
			}
		})
	})
}

func checkPart(t *testing.T, s *Space, m *example, part Part) {
	t.Helper()
	what := m.String() + " " + m.DType.String()
	element := func(row, column int) float64 { return float64(m.elements[part.Row+row][part.Column+column]) }
	plain, turned := s.Rows(part.Rows, InBlocks(part.Columns)), s.Rows(part.Columns, part.Rows)
	s.Expand(plain, &m.Packed, part)
	s.ExpandTransposed(turned, &m.Packed, part)
	each(part.Extent, func(row, column int) {
		expect(t, what, *plain.At(row, column), element(row, column), 0)
		expect(t, what, *turned.At(column, row), element(row, column), 0)
	})

	xRows := 5 + part.Column/packed.Block%2
	x, y := s.Zeros(DotRows(xRows), InBlocks(part.Columns)), s.Zeros(DotRows(xRows), part.Rows)
	each(Extent{Rows: xRows, Columns: part.Columns}, func(row, column int) { *x.At(row, column) = float32(rand.NormFloat64()) })
	s.AddPackedDots(y, x, xRows, &m.Packed, part)
	s.AddPackedDots(y, x, xRows, &m.Packed, part)
	each(Extent{Rows: xRows, Columns: part.Rows}, func(xRow, row int) {
		var sum float64
		for column := range part.Columns {
			sum += 2 * float64(*x.At(xRow, column)) * element(row, column)
		}
		expect(t, "a dot product with "+what, *y.At(xRow, row), sum, 1e-4*(1+math.Abs(sum)))
	})
}
