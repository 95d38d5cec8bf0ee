package vector

import "testing"

// BenchmarkPeak gives one core's rate for a tile whose factors are in its nearest cache. benchmarks/peak.py reads it.
func BenchmarkPeak(b *testing.B) {
	integers, form := Int8()
	for name, kind := range map[string]Arithmetic{"float32": Floats, "int8": integers} {
		b.Run(name, func(b *testing.B) {
			s, e := NewSpace(), Extent{Rows: gemmRows, Columns: active.gemmVectors * active.lanes}
			y, left, right := s.Zeros(e.Rows, e.Columns), s.Zeros(e.Rows, 2*depthAtOnce), s.Zeros(1, e.Columns).Repeated()
			for b.Loop() {
				kind.Product(y, left.Factor(), right, e, 2*depthAtOnce)
			}
			operations := 2 * e.Rows * e.Columns * 2 * depthAtOnce
			if kind == integers {
				operations *= 2 << form
			}
			b.ReportMetric(float64(operations*b.N)/b.Elapsed().Seconds(), "operations/s")
		})
	}
}
