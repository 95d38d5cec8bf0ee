package product

import (
	"bytes"
	"errors"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/fixtures/operands"
	"executorch_go/internal/kernels"
	"executorch_go/internal/system/parallel"
	"executorch_go/tensor"
)

func TestProductsAreRightOnAnyNumberOfThreads(t *testing.T) {
	operands.RequireKernels(t)
	for _, size := range []struct{ rows, depth, width int }{{1, 1, 1}, {25, 70, 65}, {7, 530, 300}, {600, 9, 80}} {
		for _, dtype := range []tensor.DType{tensor.Float32, tensor.BFloat16} {
			x := operands.Random(1, dtype, 1, size.rows, size.depth)
			rowMajor := operands.Random(2, dtype, 1, size.depth, size.width)
			transposed := operands.Random(3, dtype, 1, size.width, size.depth).Transposed()
			for _, w := range []operands.Tensor{rowMajor, transposed} {
				alone, shared := operands.Unset(1, size.rows, size.width), operands.Unset(1, size.rows, size.width)
				fixtures.Must(0, new(Kernel).Run(operands.List(x, w, alone), parallel.Alone))
				fixtures.Must(0, new(Kernel).Run(operands.List(x, w, shared), operands.ThreeThreads))
				alone.Expect(t, 1e-4, func(_, row, column int) (sum float64) {
					for k := range size.depth {
						sum += x.At(0, row, k) * w.At(0, k, column)
					}
					return sum
				})
				if !bytes.Equal(alone.Data, shared.Data) {
					t.Errorf("%+v: the threads changed the result", size)
				}
			}
		}
	}
}

func TestFactorsThatDoNotMeetAreRefused(t *testing.T) {
	tensors := operands.List(operands.Unset(1, 2, 3), operands.Unset(1, 4, 5), operands.Unset(1, 2, 5))
	if err := new(Kernel).Run(tensors, parallel.Alone); !errors.Is(err, kernels.ErrMisfit) {
		t.Errorf("got %v", err)
	}
}
