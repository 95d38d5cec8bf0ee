package matmul

import (
	"testing"

	"executorch_go/tensor"
)

func TestChoice(t *testing.T) {
	avx2, zen4 := processor{kernels: true}, processor{kernels: true, nativeBFloat16: true, beatsMKL: true}
	for _, c := range []struct {
		processor
		dtype              tensor.DType
		rows, depth, width int
		transposed         bool
		want               Provider
	}{
		{avx2, tensor.Float32, 10, 3072, 8192, true, Ours},
		{avx2, tensor.Float32, 10, 512, 512, true, ATen},
		{avx2, tensor.Float32, 10, 1 << 20, 8, true, ATen},
		{avx2, tensor.Float32, 512, 3072, 8192, true, OneDNN},
		{avx2, tensor.Float32, 512, 3072, 8192, false, ATen},
		{zen4, tensor.Float32, 512, 3072, 8192, false, Ours},
		{avx2, tensor.BFloat16, 512, 512, 512, false, Ours},
		{zen4, tensor.BFloat16, 512, 3072, 8192, false, ATen},
		{zen4, tensor.BFloat16, 10, 3072, 8192, false, Ours},
		{zen4, tensor.Int64, 10, 3072, 8192, false, ATen},
		{processor{}, tensor.Float32, 10, 3072, 8192, true, ATen},
	} {
		if got := c.choose(c.dtype, c.rows, c.depth, c.width, c.transposed); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
