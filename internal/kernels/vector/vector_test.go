package vector

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"testing"

	"executorch_go/tensor"
)

var extents = []Extent{{1, 1}, {3, 7}, {8, 16}, {13, 40}, {70, 81}, {2, 2100}}

func onEachSet(t *testing.T, test func(t *testing.T, s *Space)) {
	best := active
	defer func() { active = best }()
	for _, active = range supported() {
		t.Run(active.name, func(t *testing.T) {
			space := NewSpace()
			defer space.Release()
			test(t, space)
		})
	}
}

// random has NaN in its padding, which no result may show.
func random(s *Space, e Extent) Rows {
	rows := s.Rows(e.Rows, e.Columns)
	for i := range rows.Data {
		rows.Data[i] = float32(math.NaN())
	}
	each(e, func(row, column int) { *rows.At(row, column) = float32(rand.NormFloat64()) })
	return rows
}

func each(e Extent, visit func(row, column int)) {
	for row := range e.Rows {
		for column := range e.Columns {
			visit(row, column)
		}
	}
}

func expect(t *testing.T, what string, got float32, want, tolerance float64) {
	isSame := got == float32(want) || math.IsNaN(want) && math.IsNaN(float64(got))
	if !isSame && !(math.Abs(float64(got)-want) <= tolerance) {
		t.Helper()
		t.Fatalf("%s is %v, not %v", what, got, want)
	}
}

func TestBinaryOperations(t *testing.T) {
	references := map[Binary]func(a, b float32) float32{
		Add:          func(a, b float32) float32 { return a + b },
		Subtract:     func(a, b float32) float32 { return a - b },
		SubtractFrom: func(a, b float32) float32 { return b - a },
		Multiply:     func(a, b float32) float32 { return a * b },
		Divide:       func(a, b float32) float32 { return a / b },
		DivideInto:   func(a, b float32) float32 { return b / a },
		Larger:       func(a, b float32) float32 { return max(a, b) },
		Second:       func(_, b float32) float32 { return b },
	}
	onEachSet(t, func(t *testing.T, s *Space) {
		for op := range binaryCount {
			for _, e := range extents {
				a, b, byElement, byRow := random(s, e), random(s, e), random(s, e), random(s, e)
				op.ByElement(byElement, a, b, e)
				op.ByRow(byRow, a, b, e)
				each(e, func(row, column int) {
					x := *a.At(row, column)
					expect(t, "by element", *byElement.At(row, column), float64(references[op](x, *b.At(row, column))), 0)
					expect(t, "by row", *byRow.At(row, column), float64(references[op](x, *b.At(row, 0))), 0)
				})
			}
		}
	})
}

func TestFunctionsAreRightToAFewUnits(t *testing.T) {
	references := map[Unary]func(float64) float64{
		Exp:     math.Exp,
		Sigmoid: func(x float64) float64 { return 1 / (1 + math.Exp(-x)) },
		Tanh:    math.Tanh,
		Sqrt:    math.Sqrt,
	}
	inputs := []float64{0, math.Inf(1), math.Inf(-1), math.NaN(), 88.72, 88.73, -87, -88, 3e38, -3e38}
	for x := 1e-30; x < 200; x *= 1.001 {
		inputs = append(inputs, x, -x)
	}
	onEachSet(t, func(t *testing.T, s *Space) {
		e := Extent{Rows: 1, Columns: len(inputs)}
		a, y := s.Rows(1, e.Columns), s.Rows(1, e.Columns)
		for i, x := range inputs {
			a.Data[i] = float32(x)
		}
		for op := range unaryCount {
			op.Apply(y, a, e)
			for i := range inputs {
				want := references[op](float64(a.Data[i]))
				expect(t, "a function", y.Data[i], want, max(3e-7*math.Abs(float64(min(float32(want), 3e38))), 2e-38))
			}
		}
	})
}

func TestReductions(t *testing.T) {
	onEachSet(t, func(t *testing.T, s *Space) {
		for _, e := range extents {
			a, sums, largest := random(s, e), s.Rows(e.Rows, 1), s.Rows(e.Rows, 1)
			Sum(sums, a, e)
			Largest(largest, a, e)
			for row := range e.Rows {
				sum, top := 0.0, math.Inf(-1)
				for _, number := range a.From(row, 0).Data[:e.Columns] {
					sum, top = sum+float64(number), max(top, float64(number))
				}
				expect(t, "a sum", *sums.At(row, 0), sum, 1e-4)
				expect(t, "the largest", *largest.At(row, 0), top, 0)
			}
		}
	})
}

func TestProducts(t *testing.T) {
	onEachSet(t, func(t *testing.T, s *Space) {
		for _, e := range extents {
			for _, depth := range []int{1, 9, 300} {
				a, b, y := random(s, Extent{e.Rows, depth}), random(s, Extent{depth, e.Columns}), random(s, e)
				turned := s.Rows(depth, e.Rows)
				Transpose(turned, a, Extent{e.Rows, depth})
				Product(y, a.Factor(), b, e, depth)
				AddProduct(y, turned.Transposed(), b, e, depth)
				each(e, func(row, column int) {
					var want float64
					for k := range depth {
						want += 2 * float64(*a.At(row, k)) * float64(*b.At(k, column))
					}
					expect(t, "a product", *y.At(row, column), want, 2e-4)
				})
			}
		}
	})
}

func TestStoringAndLoadingWithAnyStrides(t *testing.T) {
	precision := map[tensor.DType]float64{tensor.Float32: 0, tensor.Float16: 0x1p-11, tensor.BFloat16: 0x1p-8}
	onEachSet(t, func(t *testing.T, s *Space) {
		for dtype, relative := range precision {
			for _, e := range extents {
				for _, strides := range [][2]int{{e.Columns, 1}, {1, e.Rows}, {2 * e.Columns, 2}} {
					// It is exactly as long as it must be, at an odd address.
					size := ((e.Rows-1)*strides[0] + (e.Columns-1)*strides[1] + 1) * int(dtype.Size())
					stored := Stored{Data: make([]byte, size+1)[1:], DType: dtype, Stride: strides[0], Step: strides[1]}
					a, back, rounded := random(s, e), random(s, e), random(s, e)
					s.Store(stored, a, e)
					s.Load(back, stored, e)
					if dtype == tensor.Float32 {
						rounded = a
					} else {
						s.Round(rounded, a, dtype, e)
					}
					each(e, func(row, column int) {
						want := float64(*a.At(row, column))
						expect(t, "what was stored", *back.At(row, column), want, relative*max(math.Abs(want), 0x1p-14))
						expect(t, "what was rounded", *rounded.At(row, column), float64(*back.At(row, column)), 0)
					})
				}
			}
		}
	})
}

func TestBFloat16RoundsTiesToEvenAndKeepsNaN(t *testing.T) {
	cases := map[uint32]uint16{
		0x3f808000: 0x3f80, 0x3f818000: 0x3f82, 0x3f808001: 0x3f81, 0xbf80ffff: 0xbf81,
		0x7f7fffff: 0x7f80, 0xff800000: 0xff80, 0x7f800001: 0x7fc0, 0xffffffff: 0x7fc0,
	}
	onEachSet(t, func(t *testing.T, s *Space) {
		for given, want := range cases {
			stored := Stored{Data: make([]byte, 2), DType: tensor.BFloat16, Step: 1}
			s.Store(stored, s.Number(math.Float32frombits(given)), Extent{Rows: 1, Columns: 1})
			if got := binary.LittleEndian.Uint16(stored.Data); got != want {
				t.Errorf("%#x became %#x, not %#x", given, got, want)
			}
		}
	})
}
