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

func levelsOf(rows, columns int) operands.Tensor {
	return operands.Of(tensor.Int8, 1, rows, columns, func(_, row, column int) float64 { return float64((row*31+column*7)%256 - 128) })
}

func TestPackedProductsAreRightOnAnyNumberOfThreads(t *testing.T) {
	operands.RequireKernels(t)
	const height, width, group = 290, 300, 64
	levels := levelsOf(height, width)
	scales, zeros := operands.Random(1, tensor.Float32, 1, height, 5), operands.Random(2, tensor.Float32, 1, height, 5)
	expanded := operands.Unset(1, height, width)
	packing := Packing{Bits: 8, Group: group}
	fixtures.Must(0, (&Expansion{packing}).Run(operands.List(levels, scales, zeros, expanded), operands.ThreeThreads))
	expanded.Expect(t, 1e-6, func(_, row, column int) float64 {
		return (levels.At(0, row, column) - zeros.At(0, row, column/group)) * scales.At(0, row, column/group)
	})

	for _, rows := range []int{1, 7, fewRows + 1} {
		for transposed, w := range map[bool]operands.Tensor{false: expanded, true: expanded.Transposed()} {
			kernel, x := &Packed{Packing: packing, Transposed: transposed}, operands.Random(3, tensor.Float32, 1, rows, w.Sizes[1])
			alone, shared := operands.Unset(1, rows, w.Sizes[2]), operands.Unset(1, rows, w.Sizes[2])
			fixtures.Must(0, kernel.Run(operands.List(levels, scales, zeros, x, alone), parallel.Alone))
			fixtures.Must(0, kernel.Run(operands.List(levels, scales, zeros, x, shared), operands.ThreeThreads))
			alone.Expect(t, 2e-3, func(_, row, column int) (sum float64) {
				for k := range w.Sizes[1] {
					sum += x.At(0, row, k) * w.At(0, k, column)
				}
				return sum
			})
			if !bytes.Equal(alone.Data, shared.Data) {
				t.Errorf("%d rows: the threads changed the result", rows)
			}
		}
	}
}

func TestPackedMatricesThatTheRoutinesCannotReadAreRefused(t *testing.T) {
	for name, c := range map[string]struct {
		packing        Packing
		levels, scales operands.Tensor
	}{
		"groups across blocks": {Packing{Bits: 8, Group: 16}, levelsOf(3, 64), operands.Unset(1, 3, 4)},
		"too few scales":       {Packing{Bits: 8, Group: 32}, levelsOf(3, 64), operands.Unset(1, 3, 1)},
		"too few levels":       {Packing{Bits: 4, Group: 32}, levelsOf(3, 16), operands.Unset(1, 3, 2)},
		"strided levels":       {Packing{Bits: 8, Group: 32}, levelsOf(64, 3).Transposed(), operands.Unset(1, 3, 2)},
	} {
		tensors := operands.List(c.levels, c.scales, operands.Unset(1, 2, 3), operands.Unset(1, 2, 64))
		if err := (&Packed{Packing: c.packing}).Run(tensors, parallel.Alone); !errors.Is(err, kernels.ErrMisfit) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
