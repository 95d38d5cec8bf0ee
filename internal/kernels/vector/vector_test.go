package vector

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"testing"

	"executorch_go/tensor"
)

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

func TestFunctionsAreRightToAFewUnits(t *testing.T) {
	inputs := []float64{0, math.Inf(1), math.Inf(-1), math.NaN(), 88.72, 88.73, -87, -88, 3e38, -3e38}
	for x := 1e-30; x < 200; x *= 1.001 {
		inputs = append(inputs, x, -x)
	}
	onEachISA(t, func(t *testing.T, s *Space) {
		e := Extent{Rows: 1, Columns: len(inputs)}
		a, y := s.Rows(1, e.Columns), s.Rows(1, e.Columns)
		for i, x := range inputs {
			a.Data[i] = float32(x)
		}
		for op := range unaryCount {
			op.Apply(y, a, e)
			for i := range inputs {
				want := unaryTwins[op](float64(a.Data[i]))
				expect(t, "a function", y.Data[i], want, max(3e-7*math.Abs(float64(min(float32(want), 3e38))), 2e-38))
			}
		}
	})
}

func TestStoringAndLoadingWithAnyStrides(t *testing.T) {
	precision := map[tensor.DType]float64{tensor.Float32: 0, tensor.Float16: 0x1p-11, tensor.BFloat16: 0x1p-8}
	onEachISA(t, func(t *testing.T, s *Space) {
		r := trial{Space: s, Rand: rand.New(rand.NewPCG(1, 2))}
		for dtype, relative := range precision {
			for _, e := range extents {
				for _, strides := range [][2]int{{e.Columns, 1}, {1, e.Rows}, {2 * e.Columns, 2}} {
					// It is exactly as long as it must be, at an odd address.
					size := ((e.Rows-1)*strides[0] + (e.Columns-1)*strides[1] + 1) * int(dtype.Size())
					stored := Stored{Data: make([]byte, size+1)[1:], DType: dtype, Stride: strides[0], Step: strides[1]}
					a, back, rounded := r.random(e), r.random(e), r.random(e)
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
	onEachISA(t, func(t *testing.T, s *Space) {
		for given, want := range cases {
			stored := Stored{Data: make([]byte, 2), DType: tensor.BFloat16, Step: 1}
			s.Store(stored, s.Number(math.Float32frombits(given)), Extent{Rows: 1, Columns: 1})
			if got := binary.LittleEndian.Uint16(stored.Data); got != want {
				t.Errorf("%#x became %#x, not %#x", given, got, want)
			}
		}
	})
}
