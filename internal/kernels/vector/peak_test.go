package vector

import (
	"testing"

	"executorch_go/internal/system"
)

// BenchmarkPeak gives one core's rate for a tile whose factors are in its nearest cache. benchmarks/peak.py reads it.
func BenchmarkPeak(b *testing.B) {
	form, _ := Int8().Forms()
	peakOf(b, "float32", Floats, 1)
	peakOf(b, "int8", Int8(), form.levelsInWord())
	if system.ThisProcessor.DotsBFloat16() {
		peakOf(b, "bfloat16", BFloat16Pairs, 2)
	}
}

func peakOf(b *testing.B, name string, kind Arithmetic, numbersInWord int) {
	const words = 2 * depthAtOnce
	b.Run(name, func(b *testing.B) {
		s, e := NewSpace(), Extent{Rows: gemmRows, Columns: active.gemmVectors * active.lanes}
		y, left, right := s.Zeros(e.Rows, e.Columns), s.Zeros(e.Rows, words), s.Zeros(1, e.Columns).Repeated()
		for b.Loop() {
			kind.Product(y, left.Factor(), right, e, words)
		}
		operations := 2 * e.Rows * e.Columns * words * numbersInWord
		b.ReportMetric(float64(operations*b.N)/b.Elapsed().Seconds(), "operations/s")
	})
}
