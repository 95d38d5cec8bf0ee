package rows

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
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

// twin is a value of a program, and what it should be for a row of the input.
type twin struct {
	Value
	of func(input []float64) []float64
}

func (t twin) mapped(value Value, change func(row []float64) []float64) twin {
	return twin{Value: value, of: func(input []float64) []float64 { return change(slices.Clone(t.of(input))) }}
}

func randomStep(b *Builder, chance *rand.Rand, x, y twin) twin {
	switch chance.IntN(6) {
	case 0:
		return x.mapped(b.Apply(vector.Tanh, x.Value), func(row []float64) []float64 {
			for i := range row {
				row[i] = math.Tanh(row[i])
			}
			return row
		})
	case 1:
		return x.mapped(b.Reduce(Largest, x.Value), func(row []float64) []float64 { return []float64{slices.Max(row)} })
	case 2:
		first := chance.IntN(x.Width)
		width := 1 + chance.IntN(x.Width-first)
		return x.mapped(x.Part(first, width), func(row []float64) []float64 { return row[first : first+width] })
	case 3:
		join := func(input []float64) []float64 { return slices.Concat(x.of(input), y.of(input)) }
		return twin{Value: b.Join(x.Value, y.Value), of: join}
	}
	if x.Width != y.Width && x.Width != 1 && y.Width != 1 {
		y = twin{Value: b.Number(2), of: func([]float64) []float64 { return []float64{2} }}
	}
	subtract := func(input []float64) (row []float64) {
		left, right := x.of(input), y.of(input)
		for i := range max(len(left), len(right)) {
			row = append(row, left[i%len(left)]-right[i%len(right)])
		}
		return row
	}
	return twin{Value: b.Combine(vector.Subtract, x.Value, y.Value), of: subtract}
}

// Values share registers, so a mistake there shows only in some orders of steps.
func TestRandomPrograms(t *testing.T) {
	// There are several blocks, since the last is never read in place.
	const rows = 35
	for seed := range uint64(200) {
		chance := rand.New(rand.NewPCG(seed, 0))
		dtype := []tensor.DType{tensor.BFloat16, tensor.Float32}[seed%2]
		x := operands.Random(seed, dtype, 2, rows, 1+chance.IntN(40))
		b := NewBuilder()
		loaded := b.Load(b.AddTensor(Tensor{Role: EachRow, Width: x.Size(-1)}), x.DType)
		made := []twin{{Value: loaded, of: func(input []float64) []float64 { return input }}}
		pick := func() twin { return made[chance.IntN(len(made))] }
		for range 12 {
			made = append(made, randomStep(b, chance, pick(), pick()))
		}
		wanted, tensors := []twin{pick(), pick(), made[len(made)-1]}, []operands.Tensor{x}
		for _, each := range wanted {
			b.Store(b.AddTensor(Tensor{Role: EachRow, Width: each.Width}), each.Value)
			tensors = append(tensors, operands.Unset(2, rows, each.Width))
		}
		fixtures.Must(0, b.Finish().Run(operands.List(tensors...), parallel.Alone))

		for position, each := range wanted {
			var expected []float64
			tensors[1+position].Expect(t, 1e-5, func(matrix, row, column int) float64 {
				if column == 0 {
					input := make([]float64, x.Size(-1))
					for i := range input {
						input[i] = x.At(matrix, row, i)
					}
					expected = each.of(input)
				}
				return expected[column]
			})
		}
	}
}

func TestTotalsDoNotDependOnTheThreads(t *testing.T) {
	const rows, width, rank = 3000, 100, 3
	x, down := operands.Random(1, tensor.Float32, 1, rows, width), operands.Random(2, tensor.Float32, 1, rank, width).Transposed()
	b := NewBuilder()
	wide := b.Load(b.AddTensor(Tensor{Role: EachRow, Width: width}), x.DType)
	thin := b.Product(wide, b.AddTensor(Tensor{Role: Factor, Depth: width, Width: rank}))
	b.Store(b.AddTensor(Tensor{Role: EachRow, Width: rank}), thin)
	b.Outer(b.AddTensor(Tensor{Role: TurnedTotal, Depth: rank, Width: width}), thin, wide)
	program := b.Finish()

	product, alone, shared := operands.Unset(1, rows, rank), operands.Unset(1, width, rank), operands.Unset(1, width, rank)
	fixtures.Must(0, program.Run(operands.List(x, down, product, alone), parallel.Alone))
	fixtures.Must(0, program.Run(operands.List(x, down, product, shared), operands.ThreeThreads))
	product.Expect(t, 1e-4, func(_, row, column int) (sum float64) {
		for k := range width {
			sum += x.At(0, row, k) * down.At(0, k, column)
		}
		return sum
	})
	alone.Expect(t, 1e-3, func(_, k, column int) (sum float64) {
		for row := range rows {
			sum += x.At(0, row, k) * product.At(0, row, column)
		}
		return sum
	})
	if !bytes.Equal(alone.Data, shared.Data) {
		t.Error("the threads changed the total")
	}
}

func TestAPositionOutsideItsRowIsRefused(t *testing.T) {
	x := operands.Random(1, tensor.Float32, 1, 1, 5)
	b := NewBuilder()
	row := b.Load(b.AddTensor(Tensor{Role: EachRow, Width: 5}), x.DType)
	picked := b.Pick(row, b.AddTensor(Tensor{Role: Positions, Width: 1, Depth: 5}))
	b.Store(b.AddTensor(Tensor{Role: EachRow, Width: 1}), picked)
	program := b.Finish()

	for position, want := range map[int64]error{-1: kernels.ErrMisfit, 4: nil, 5: kernels.ErrMisfit} {
		data := binary.NativeEndian.AppendUint64(nil, uint64(position))
		positions := operands.Tensor{Tensor: kernels.Tensor{Data: data, DType: tensor.Int64, Sizes: []int{1, 1}, Strides: []int{1, 1}}}
		result := operands.Unset(1, 1, 1)
		if err := program.Run(operands.List(x, positions, result), parallel.Alone); !errors.Is(err, want) {
			t.Errorf("position %d gave %v", position, err)
		}
		if want == nil {
			result.Expect(t, 0, func(_, _, _ int) float64 { return x.At(0, 0, 4) })
		}
	}
}
