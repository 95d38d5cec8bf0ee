package product

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/fixtures/operands"
	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/parallel"
	"executorch_go/tensor"
)

func TestMain(m *testing.M) { operands.RunOnEachISA(m) }

// check gives a kernel x and the other operands, which stand for w and any bias, by each provider.
func check(t *testing.T, kernel Kernel, x, w operands.Tensor, others ...operands.Tensor) {
	t.Helper()
	rows, depth, width := x.Sizes[1], w.Sizes[1], w.Sizes[2]
	want := operands.Of(tensor.Float32, 1, rows, width, func(_, row, column int) (sum float64) {
		for k := range depth {
			sum += x.At(0, row, k) * w.At(0, k, column)
		}
		if bias := others[len(others)-1]; kernel.HasBias {
			sum += bias.At(0, row%bias.Sizes[1], column%bias.Sizes[2])
		}
		return sum
	})
	// A sum of that many terms has errors of about the root of that times a term's.
	ofTerms := math.Sqrt(float64(depth)) * largest(w)
	tolerances := map[Provider]float64{GEMV: 2e-3, GEMM: 2e-3, PairGEMM: 2e-3 + ofTerms/256, Int8GEMM: ofTerms / 40}
	kernel.SlabDepth = 2 * vector.Rotated
	for provider, tolerance := range tolerances {
		kernel.Choice.Many = provider
		run := func(team parallel.Team) operands.Tensor {
			y := operands.Unset(1, rows, width)
			fixtures.Must(0, kernel.Run(operands.List(slices.Concat([]operands.Tensor{x}, others, []operands.Tensor{y})...), team))
			return y
		}
		alone := run(parallel.Alone)
		alone.Expect(t, tolerance, want.At)
		if !bytes.Equal(alone.Data, run(operands.ThreeThreads).Data) {
			t.Errorf("%v, %d×%d×%d: the threads changed the result", kernel.Choice.Many, rows, depth, width)
		}
	}
}

func largest(w operands.Tensor) (magnitude float64) {
	w.Each(func(matrix, row, column int) { magnitude = max(magnitude, math.Abs(w.At(matrix, row, column))) })
	return magnitude
}

func TestManyPartsOfADenseX(t *testing.T) {
	for _, size := range []struct{ rows, depth, width int }{{2200, 6, 70}, {7, 1090, 260}, {30, 10, 1100}} {
		w := operands.Random(2, tensor.BFloat16, 1, size.depth, size.width)
		check(t, Kernel{}, operands.Random(1, tensor.BFloat16, 1, size.rows, size.depth), w, w)
	}
}

func TestDenseWeightsOfAnyStrides(t *testing.T) {
	for _, size := range []struct{ rows, depth, width int }{{1, 1, 1}, {25, 70, 65}, {3, 1100, 130}, {4, 20, 300}, {600, 9, 80}} {
		for _, dtype := range []tensor.DType{tensor.Float32, tensor.BFloat16} {
			x := operands.Random(1, dtype, 1, size.depth, size.rows).Transposed()
			rowMajor := operands.Random(2, dtype, 1, size.depth, size.width)
			transposed := operands.Random(3, dtype, 1, size.width, size.depth).Transposed()
			sliced, spaced := operands.Random(4, dtype, 1, size.depth, 2*size.width), operands.Random(5, dtype, 1, size.depth, 2*size.width)
			sliced.Sizes[2] = size.width
			spaced.Sizes[2], spaced.Strides[2] = size.width, 2
			for _, w := range []operands.Tensor{rowMajor, transposed, sliced, spaced} {
				check(t, Kernel{}, x, w, w)
			}
		}
	}
}

func TestABiasIsBroadcast(t *testing.T) {
	const rows, depth, width = 30, 20, 300
	x := operands.Random(1, tensor.Float32, 1, rows, depth)
	for _, w := range []operands.Tensor{operands.Random(2, x.DType, 1, depth, width), operands.Random(3, x.DType, 1, width, depth).Transposed()} {
		for _, size := range [][2]int{{1, 1}, {1, width}, {rows, 1}, {rows, width}} {
			check(t, Kernel{HasBias: true}, x, w, w, operands.Random(4, tensor.BFloat16, 1, size[0], size[1]))
		}
	}
}

func TestEachBandHasItsOwnRowsOfABias(t *testing.T) {
	const rows, depth, width = mostBandRows + 1, 4, 3
	w, bias := operands.Random(2, tensor.Float32, 1, depth, width), operands.Random(3, tensor.Float32, 1, rows, width)
	check(t, Kernel{HasBias: true}, operands.Random(1, tensor.Float32, 1, rows, depth), w, w, bias)
}

func levelsOf(rows, columns int) operands.Tensor {
	return operands.Of(tensor.Int8, 1, rows, columns, func(_, row, column int) float64 { return float64((row*31+column*7)%256 - 128) })
}

func TestPackedWeights(t *testing.T) {
	const height, width, group = 290, 300, 64
	levels := levelsOf(height, width)
	scales, zeros := operands.Random(1, tensor.Float32, 1, height, 5), operands.Random(2, tensor.Float32, 1, height, 5)
	expanded := operands.Unset(1, height, width)
	packing := Packing{Bits: 8, Group: group}
	fixtures.Must(0, (&Expansion{packing}).Run(operands.List(levels, scales, zeros, expanded), operands.ThreeThreads))
	expanded.Expect(t, 1e-6, func(_, row, column int) float64 {
		return (levels.At(0, row, column) - zeros.At(0, row, column/group)) * scales.At(0, row, column/group)
	})

	for _, rows := range []int{1, 7} {
		for transposed, w := range map[bool]operands.Tensor{false: expanded, true: expanded.Transposed()} {
			kernel := Kernel{Packed: &Packed{Packing: packing, Transposed: transposed}}
			check(t, kernel, operands.Random(3, tensor.Float32, 1, rows, w.Sizes[1]), w, levels, scales, zeros)
		}
	}
}

func TestOperandsThatDoNotFitAreRefused(t *testing.T) {
	packedIn := func(bits, group int) Kernel {
		return Kernel{Packed: &Packed{Packing: Packing{Bits: bits, Group: group}}}
	}
	for name, c := range map[string]struct {
		kernel        Kernel
		first, second operands.Tensor
	}{
		"another depth":        {Kernel{HasBias: true}, operands.Unset(1, 4, 64), operands.Unset(1, 1, 64)},
		"a shorter bias":       {Kernel{HasBias: true}, operands.Unset(1, 3, 64), operands.Unset(1, 1, 63)},
		"groups across blocks": {packedIn(8, 16), levelsOf(3, 64), operands.Unset(1, 3, 4)},
		"too few scales":       {packedIn(8, 32), levelsOf(3, 64), operands.Unset(1, 3, 1)},
		"too few levels":       {packedIn(4, 32), levelsOf(3, 16), operands.Unset(1, 3, 2)},
		"strided levels":       {packedIn(8, 32), levelsOf(64, 3).Transposed(), operands.Unset(1, 3, 2)},
	} {
		tensors := operands.List(operands.Unset(1, 2, 3), c.first, c.second, operands.Unset(1, 2, 64))
		if err := c.kernel.Run(tensors, parallel.Alone); !errors.Is(err, kernels.ErrMisfit) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
