package product

import (
	"testing"

	"executorch_go/internal/system"
	"executorch_go/tensor"
)

func TestWhoComputesAProduct(t *testing.T) {
	older := system.Processor{ISA: system.AVX2, RunsKernels: true, IsAMD: true}
	zen4 := system.Processor{ISA: system.AVX512, RunsKernels: true, IsAMD: true, NativeBFloat16: true}
	arm := system.Processor{ISA: system.I8MM, RunsKernels: true}
	withAMX := system.Processor{ISA: system.AVX512, RunsKernels: true, NativeBFloat16: true}
	large := func(dtype tensor.DType) Factors { return Factors{DType: dtype, Depth: 3072, Width: 8192} }
	small := func(dtype tensor.DType) Factors { return Factors{DType: dtype, Depth: 512, Width: 512} }
	for _, c := range []struct {
		system.Processor
		Factors
		want string
	}{
		{older, large(tensor.Float32), "gemv up to 64 rows, gemm up to 192, then aten"},
		{zen4, large(tensor.Float32), "gemv up to 64 rows, then gemm"},
		{older, small(tensor.Float32), "aten"},
		{zen4, small(tensor.Float32), "aten up to 64 rows, then gemm"},
		{older, Factors{DType: tensor.Float32, Depth: 512, Width: 512, IsWidened: true}, "aten up to 64 rows, then gemm"},
		{older, Factors{DType: tensor.BFloat16, Depth: 1 << 20, Width: 8}, "aten"},
		{older, small(tensor.BFloat16), "gemv up to 64 rows, then gemm"},
		{zen4, small(tensor.BFloat16), "aten"},
		{zen4, large(tensor.BFloat16), "gemv up to 16 rows, then aten"},
		{zen4, large(tensor.Float16), "gemv up to 64 rows, then gemm"},
		{older, Factors{DType: tensor.BFloat16, IsPacked: true}, "gemv up to 16 rows, then gemm"},
		{zen4, Factors{DType: tensor.BFloat16, IsPacked: true}, "gemv up to 16 rows, then pair_gemm"},
		{withAMX, Factors{DType: tensor.BFloat16, IsPacked: true}, "gemv up to 16 rows, then aten"},
		{arm, large(tensor.Float32), "gemv up to 64 rows, then aten"},
		{arm, large(tensor.BFloat16), "gemv up to 64 rows, then widened_aten"},
		{arm, Factors{DType: tensor.BFloat16, IsPacked: true}, "gemv up to 16 rows, then widened_aten"},
		{zen4, large(tensor.Int64), "aten"},
		{system.Processor{}, large(tensor.Float32), "aten"},
	} {
		if got := Choose(c.Processor, c.Factors); got.String() != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestWhoComputesInInt8(t *testing.T) {
	older := system.Processor{ISA: system.AVX2, RunsKernels: true}
	zen4 := system.Processor{ISA: system.AVX512, RunsKernels: true, NativeBFloat16: true, HasVNNI: true}
	withAMX := system.Processor{ISA: system.AVX512, RunsKernels: true, NativeBFloat16: true, NativeInt8: true}
	for _, c := range []struct {
		system.Processor
		depth, width int64
		want         Provider
		slabDepth    int
	}{
		{older, 960, 2560, Int8GEMM, 512},
		{older, 49152, 576, Int8GEMM, 768},
		{older, 576, 192, GEMM, 0},
		{zen4, 8192, 3072, Int8GEMM, 768},
		{zen4, 32064, 3072, Int8GEMM, 768},
		{zen4, 49152, 576, ATen, 0},
		{withAMX, 8192, 3072, Int8ATen, 4096},
		{withAMX, 49152, 576, ATen, 0},
		{system.Processor{ISA: system.NEON, RunsKernels: true}, 960, 2560, WidenedATen, 0},
		{system.Processor{ISA: system.I8MM, RunsKernels: true, NativeBFloat16: true}, 960, 2560, Int8GEMM, 512},
		{system.Processor{}, 960, 2560, ATen, 0},
	} {
		f := Factors{DType: tensor.BFloat16, Depth: c.depth, Width: c.width}
		if got, slabDepth := InInt8(c.Processor, f, Choose(c.Processor, f)); got.Many != c.want || slabDepth != c.slabDepth {
			t.Errorf("%+v: got %v, in slabs of %d", c, got, slabDepth)
		}
	}
}

func TestInt8LeavesFewRowsAsTheyWere(t *testing.T) {
	for _, isNative := range []bool{false, true} {
		for _, f := range []Factors{{Depth: 512, Width: 512}, {Depth: 3072, Width: 8192}, {Depth: 512, Width: 512, IsPacked: true}} {
			f.DType = tensor.BFloat16
			p := system.Processor{ISA: system.AVX512, RunsKernels: true, NativeBFloat16: isNative}
			usual := Choose(p, f)
			got, _ := InInt8(p, f, usual)
			for _, rows := range []int64{1, 16, 17, 64} {
				if got.For(rows) != usual.For(rows) || got.For(65) != Int8GEMM {
					t.Errorf("%+v, %d rows: got %v", f, rows, got)
				}
			}
		}
	}
}
