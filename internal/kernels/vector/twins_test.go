package vector

import (
	"math"
	"math/rand/v2"
	"testing"

	"executorch_go/internal/system"
	"executorch_go/tensor"
)

var (
	extents = []Extent{{1, 1}, {3, 7}, {8, 16}, {13, 40}, {70, 81}, {2, 2100}}
	dtypes  = []tensor.DType{tensor.Float32, tensor.BFloat16, tensor.Float16}
)

func onEachISA(t *testing.T, test func(t *testing.T, s *Space)) {
	EachISA(func(isa system.ISA) {
		t.Run(isa.String(), func(t *testing.T) {
			space := NewSpace()
			defer space.Release()
			test(t, space)
		})
	})
}

// trial gives some work the same random operands each time, and keeps its results.
type trial struct {
	*Space
	*rand.Rand
	results []float32
}

// random has NaN in its padding, which no result may show.
func (r *trial) random(e Extent) Rows {
	rows := r.Rows(e.Rows, e.Columns)
	for i := range rows.Data {
		rows.Data[i] = float32(math.NaN())
	}
	each(e, func(row, column int) { *rows.At(row, column) = float32(r.NormFloat64()) })
	return rows
}

func (r *trial) stored(dtype tensor.DType, e Extent) Stored {
	m := Stored{Data: make([]byte, e.Rows*e.Columns*int(dtype.Size())), DType: dtype, Stride: e.Columns, Step: 1}
	r.Store(m, r.random(e), e)
	return m
}

func (r *trial) keep(y Rows, e Extent) {
	each(e, func(row, column int) { r.results = append(r.results, *y.At(row, column)) })
}

// expectAsTwins does some work with each instruction set, and again with the twins of its routines.
func expectAsTwins(t *testing.T, tolerance float64, work func(r *trial)) {
	onEachISA(t, func(t *testing.T, s *Space) {
		run := func() []float32 {
			r := &trial{Space: s, Rand: rand.New(rand.NewPCG(1, 2))}
			work(r)
			return r.results
		}
		got := run()
		active = twins(active.geometry)
		for i, want := range run() {
			if !(math.Abs(float64(got[i]-want)) <= tolerance) {
				t.Fatalf("result %d is %v, and its twin's %v", i, got[i], want)
			}
		}
	})
}

func TestBinaryOperations(t *testing.T) {
	expectAsTwins(t, 0, func(r *trial) {
		for op := range binaryCount {
			for _, e := range extents {
				a, b, y := r.random(e), r.random(e), r.random(e)
				op.ByElement(y, a, b, e)
				r.keep(y, e)
				op.ByRow(y, a, b, e)
				r.keep(y, e)
			}
		}
	})
}

func TestReductions(t *testing.T) {
	expectAsTwins(t, 2e-4, func(r *trial) {
		for _, e := range extents {
			a, y := r.random(e), r.Rows(e.Rows, 2)
			Sum(y, a, e)
			Largest(y.From(0, 1), a, e)
			r.keep(y, Extent{e.Rows, 2})
		}
	})
}

func TestConversions(t *testing.T) {
	expectAsTwins(t, 0, func(r *trial) {
		for _, dtype := range dtypes {
			for _, e := range extents {
				y := r.Rows(e.Columns, e.Rows)
				r.Load(y, r.stored(dtype, e).Transposed(), Extent{e.Columns, e.Rows})
				r.keep(y, Extent{e.Columns, e.Rows})
			}
		}
	})
}

func TestEachGEMMTile(t *testing.T) {
	expectAsTwins(t, 2e-4, func(r *trial) {
		for rows := 1; rows <= gemmRows+1; rows++ {
			for columns := 1; columns < 6*Lanes; columns += Lanes {
				e, depth := Extent{rows, columns}, 1+r.IntN(300)
				y, b := r.random(e), r.random(Extent{depth, columns})
				Product(y, r.random(Extent{rows, depth}).Factor(), b, e, depth)
				AddProduct(y, r.random(Extent{depth, rows}).Transposed(), b, e, depth)
				r.keep(y, e)
			}
		}
	})
}

func TestEachGEMVTile(t *testing.T) {
	const depth, width = 3 * Lanes, 8 * Lanes
	expectAsTwins(t, 1e-4, func(r *trial) {
		for _, dtype := range dtypes {
			for rows := 1; rows <= 13; rows++ {
				x, y := r.stored(dtype, Extent{rows, depth}), r.random(Extent{rows, width})
				AddDots(y, r.TilesForDots(x, Extent{rows, depth}), 0, r.stored(dtype, Extent{DotColumns, depth}), depth, 0)
				AddAxpys(y, r.TilesForAxpys(x, Extent{rows, depth}), 0, r.stored(dtype, Extent{depth, width}), Extent{depth, width})
				r.keep(y, Extent{rows, width})
			}
		}
	})
}

func TestBFloat16Pairs(t *testing.T) {
	expectAsTwins(t, 2e-4, func(r *trial) {
		for rows := 1; rows <= gemmRows+1; rows++ {
			for columns := 1; columns < 6*Lanes; columns += Lanes {
				kind, e, depth := BFloat16Pairs, Extent{rows, columns}, 1+r.IntN(600)
				left := kind.Along(r.Space, kind.Room(r.Space, rows, kind.Words(depth)), r.random(Extent{rows, depth}), Extent{rows, depth})
				right := kind.Down(kind.Room(r.Space, kind.Words(depth), columns), r.random(Extent{depth, columns}), Extent{depth, columns})
				y := r.random(e)
				kind.AddProduct(y, left.Factor(), right, e, kind.Words(depth))
				r.keep(y, e)
			}
		}
	})
}

func TestLevels(t *testing.T) {
	expectAsTwins(t, 0, func(r *trial) {
		for _, e := range extents {
			for form := range wordFormCount {
				depth := form.Words(e.Rows)
				a, words, scales := r.Rows(e.Rows+Rotated, e.Columns), r.Rows(depth, e.Columns), r.Rows(2, e.Columns)
				Second.ByElement(a, a, r.random(e), e)
				form.Quantize(words, scales, a, e)
				r.keep(scales, Extent{1, e.Columns})
				each(Extent{depth, e.Columns}, func(row, column int) {
					bits := math.Float32bits(*words.At(row, column))
					r.results = append(r.results, float32(bits>>16), float32(bits&0xffff))
				})
			}
		}
	})
}

func TestScaling(t *testing.T) {
	expectAsTwins(t, 0, func(r *trial) {
		for _, e := range extents {
			// Any bits are an integer.
			y, integers, line := r.random(e), r.random(e), Extent{1, max(e.Rows, e.Columns)}
			scaling := Scaling{OfRows: r.random(line).Data, OfColumns: r.random(line), Starts: r.random(line)}
			for _, adds := range []bool{true, false} {
				scaling.Apply(y, integers, e, adds)
				r.keep(y, e)
			}
		}
	})
}

// The first row and column have the highest levels throughout, whose sums must not saturate.
func TestEachIntegerTile(t *testing.T) {
	onEachISA(t, func(t *testing.T, s *Space) {
		kind := Int8()
		left, right := kind.Forms()
		const words = 300
		perWord := left.levelsInWord()
		levelAt := func(line, k int) int32 { return highestLevel - int32(line*(k*k+line)%(2*highestLevel+1)) }
		wordAt := func(form WordForm, line, word int) float32 {
			var bits uint32
			for part := range perWord {
				bits |= uint32(levelAt(line, word*perWord+part)) << (32 - 32/perWord) >> (32 - 32/perWord) << (part * 32 / perWord)
			}
			if form == InOffsetQuads {
				bits ^= 0x80808080
			}
			return math.Float32frombits(bits)
		}
		for rows := 1; rows <= gemmRows; rows++ {
			for columns := Lanes; columns <= 5*Lanes; columns += Lanes {
				a, b, y := s.Rows(rows, words), s.Rows(words, columns), s.Rows(rows, columns)
				each(Extent{rows, words}, func(row, word int) { *a.At(row, word) = wordAt(left, row, word) })
				each(Extent{words, columns}, func(word, column int) { *b.At(word, column) = wordAt(right, column, word) })
				kind.Arrange(b, y, Extent{words, columns})
				Second.ByElement(y, y, y.Repeated(), Extent{rows, columns})
				kind.AddProduct(y, a.Factor(), b, Extent{rows, columns}, words)
				each(Extent{rows, columns}, func(row, column int) {
					var want int32
					for k := range words * perWord {
						want += levelAt(row, k) * levelAt(column, k)
					}
					if got := int32(math.Float32bits(*y.At(row, column))); got != want {
						t.Fatalf("in %d×%d, the sum at %d, %d is %d and not %d", rows, columns, row, column, got, want)
					}
				})
			}
		}
	})
}
