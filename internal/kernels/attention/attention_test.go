package attention

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/fixtures/operands"
	"executorch_go/internal/format/numbers"
	"executorch_go/internal/kernels"
	"executorch_go/internal/system/parallel"
	"executorch_go/tensor"
)

func TestMain(m *testing.M) { operands.RunOnEachISA(m) }

const (
	heads, queryCount, keyCount = 2, 263, 271
	keyWidth, valueWidth        = 20, 9
	lowest                      = -math.MaxFloat32
)

// visibility says whether a query sees a key.
type visibility func(head, query, key int) bool

func causal(_, query, key int) bool { return key <= query+keyCount-queryCount }

var visibilities = map[string]visibility{
	"causal": causal,
	"window": func(head, query, key int) bool { return causal(head, query, key) && !causal(head, query-5, key) },
	"holes":  func(head, query, key int) bool { return causal(head, query, key) && key%7 != 3 },
	// The first queries of one head see nothing.
	"left padding": func(head, query, key int) bool { return causal(head, query, key) && key >= 81*head },
}

func maskOf(dtype tensor.DType, sees visibility, seen, hidden float64) operands.Tensor {
	return operands.Of(dtype, heads, queryCount, keyCount, func(head, query, key int) float64 {
		if sees(head, query, key) {
			return seen
		}
		return hidden
	})
}

type problem struct {
	Kernel
	q, k, v, g operands.Tensor
	masks      []operands.Tensor
}

func newProblem(kernel Kernel, masks ...operands.Tensor) problem {
	return problem{
		Kernel: kernel,
		q:      operands.Random(1, tensor.Float32, heads, queryCount, keyWidth),
		k:      operands.Random(2, tensor.BFloat16, heads, keyWidth, keyCount).Transposed(),
		v:      operands.Random(3, tensor.BFloat16, heads, keyCount, valueWidth),
		g:      operands.Random(4, tensor.Float32, heads, queryCount, valueWidth),
		masks:  masks,
	}
}

func sum(count int, term func(int) float64) (total float64) {
	for i := range count {
		total += term(i)
	}
	return total
}

// score also gives its derivative by the scaled product.
func (p problem) score(head, query, key int) (score, slope float64) {
	score = float64(p.Scale) * sum(keyWidth, func(i int) float64 { return p.q.At(head, query, i) * p.k.At(head, key, i) })
	slope = 1
	if p.Cap != 0 {
		tanh := math.Tanh(score)
		score, slope = float64(p.Cap)*tanh, 1-tanh*tanh
	}
	for number, mask := range p.Masks {
		switch value := p.masks[number].At(head, query, key); {
		case mask.Subtracts:
			score -= value
		case !mask.Selects:
			score += value
		case (value != 0) == mask.HidesIf:
			score, slope = float64(mask.Fill), 0
		}
		if mask.rounds() && score < hiding {
			score = numbers.Round(score, mask.RoundsTo)
		}
	}
	return score, slope
}

// reference gives the weights and the gradients of the scores, by head, query and key.
func (p problem) reference() (weights, gradients *[heads][queryCount][keyCount]float64) {
	weights, gradients = new([heads][queryCount][keyCount]float64), new([heads][queryCount][keyCount]float64)
	for head := range heads {
		for query := range queryCount {
			var scores, slopes, pulls [keyCount]float64
			for key := range keyCount {
				scores[key], slopes[key] = p.score(head, query, key)
				pulls[key] = sum(valueWidth, func(i int) float64 { return p.g.At(head, query, i) * p.v.At(head, key, i) })
			}
			largest, own := slices.Max(scores[:]), &weights[head][query]
			total := sum(keyCount, func(key int) float64 { return math.Exp(scores[key] - largest) })
			for key := range keyCount {
				own[key] = math.Exp(scores[key]-largest) / total
			}
			mean := sum(keyCount, func(key int) float64 { return own[key] * pulls[key] })
			for key := range keyCount {
				gradients[head][query][key] = own[key] * (pulls[key] - mean) * slopes[key]
			}
		}
	}
	return weights, gradients
}

// run gives the output, and the gradients of the queries, the keys and the values.
func (p problem) run(team parallel.Team) []operands.Tensor {
	results := []operands.Tensor{
		operands.Unset(heads, queryCount, valueWidth),
		operands.Unset(heads, queryCount, keyWidth),
		operands.Unset(heads, keyCount, keyWidth),
		operands.Unset(heads, keyCount, valueWidth),
	}
	given := []operands.Tensor{p.q, p.k, p.v, p.g}
	fixtures.Must(0, p.Run(operands.List(slices.Concat(given[:3], p.masks, results[:1])...), team))
	p.Queries, p.Keys, p.Values, p.GradientScale = true, true, true, 3
	fixtures.Must(0, p.Run(operands.List(slices.Concat(given, p.masks, results[1:])...), team))
	return results
}

func (p problem) check(t *testing.T, tolerance float64) {
	results := p.run(parallel.Alone)
	weights, gradients := p.reference()
	results[0].Expect(t, tolerance, func(head, query, i int) float64 {
		return sum(keyCount, func(key int) float64 { return weights[head][query][key] * p.v.At(head, key, i) })
	})
	results[1].Expect(t, tolerance, func(head, query, i int) float64 {
		return 3 * sum(keyCount, func(key int) float64 { return gradients[head][query][key] * p.k.At(head, key, i) })
	})
	results[2].Expect(t, tolerance, func(head, key, i int) float64 {
		return 3 * sum(queryCount, func(query int) float64 { return gradients[head][query][key] * p.q.At(head, query, i) })
	})
	results[3].Expect(t, tolerance, func(head, key, i int) float64 {
		return sum(queryCount, func(query int) float64 { return weights[head][query][key] * p.g.At(head, query, i) })
	})
	for position, shared := range p.run(operands.ThreeThreads) {
		if !bytes.Equal(shared.Data, results[position].Data) {
			t.Errorf("the threads changed result %d", position)
		}
	}
	for form, encoded := range map[string]problem{"edges": p.byEdges(), "bits": p.byBits()} {
		for position, result := range encoded.run(parallel.Alone) {
			if !bytes.Equal(result.Data, results[position].Data) {
				t.Errorf("the %s changed result %d", form, position)
			}
		}
	}
}

// byBits is byEdges with a bit for each key.
func (p problem) byBits() problem {
	const rowBytes = (keyCount + 7) / 8
	encoded := p.byEdges()
	for number, mask := range encoded.Masks {
		if mask.Edges == nil {
			continue
		}
		data := make([]byte, heads*queryCount*rowBytes)
		for row := range heads * queryCount {
			for key := range keyCount {
				if kernels.Number(p.masks[number].At(row/queryCount, row%queryCount, key)) == mask.Edges[1] {
					data[row*rowBytes+key/8] |= 1 << (key % 8)
				}
			}
		}
		encoded.masks[number].Tensor = kernels.Tensor{
			Data:    data,
			DType:   tensor.Int8,
			Sizes:   []int{heads, queryCount, rowBytes},
			Strides: []int{queryCount * rowBytes, rowBytes, 1},
		}
	}
	return encoded
}

// byEdges is the same problem, with each mask of two values given so.
func (p problem) byEdges() problem {
	p.Masks, p.masks = slices.Clone(p.Masks), slices.Clone(p.masks)
	for number, whole := range p.masks {
		levels, data := []float64{whole.At(0, 0, 0)}, []byte{}
		for row := range heads * queryCount {
			before, end := levels[0], len(data)+4*keyCount
			for key := range keyCount {
				if value := whole.At(row/queryCount, row%queryCount, key); value != before {
					before, data = value, binary.NativeEndian.AppendUint32(data, uint32(key))
				}
				if len(levels) <= 2 && !slices.Contains(levels, before) {
					levels = append(levels, before)
				}
			}
			for len(data) < end {
				data = binary.NativeEndian.AppendUint32(data, keyCount)
			}
		}
		if len(levels) == 2 {
			p.Masks[number].Edges = &[2]kernels.Number{kernels.Number(levels[0]), kernels.Number(levels[1])}
			p.masks[number].Data, p.masks[number].DType = data, tensor.Int32
		}
	}
	return p
}

func TestMasksThatAreAddedOrSelect(t *testing.T) {
	for name, sees := range visibilities {
		t.Run(name, func(t *testing.T) {
			newProblem(Kernel{Scale: 0.25, Masks: []Mask{{}}}, maskOf(tensor.Float32, sees, 0, lowest)).check(t, 1e-4)
			selecting := Kernel{Scale: 0.25, Cap: 2, Masks: []Mask{{Selects: true, Fill: lowest}}}
			newProblem(selecting, maskOf(tensor.Bool, sees, 1, 0)).check(t, 1e-4)
		})
	}
}

func TestTheSumsOfAQueryThatSeesNothingAreRounded(t *testing.T) {
	for dtype, hidden := range map[tensor.DType]float64{tensor.Float16: -65504, tensor.BFloat16: -10_000} {
		mask := maskOf(tensor.Float32, visibilities["left padding"], 0, hidden)
		newProblem(Kernel{Scale: 0.25, Masks: []Mask{{RoundsTo: dtype}}}, mask).check(t, 1e-4)
	}
}

func TestSumsThatAllOverflowAreNotRounded(t *testing.T) {
	mask := maskOf(tensor.Float32, visibilities["left padding"], 0, -65504)
	var results [][]operands.Tensor
	for _, dtype := range []tensor.DType{tensor.Float16, tensor.Float32} {
		p := newProblem(Kernel{Scale: 1, Masks: []Mask{{RoundsTo: dtype}}}, mask)
		p.q = operands.Of(tensor.Float32, heads, queryCount, keyWidth, func(_, _, _ int) float64 { return -1 })
		p.k = operands.Of(tensor.Float32, heads, keyCount, keyWidth, func(_, key, _ int) float64 { return float64(1 + key%3) })
		results = append(results, p.run(parallel.Alone))
	}
	for position, rounded := range results[0] {
		rounded.Expect(t, 1e-6, results[1][position].At)
	}
}

func TestNoMask(t *testing.T) { newProblem(Kernel{Scale: 0.25}).check(t, 1e-4) }

func TestABiasUnderAMask(t *testing.T) {
	kernel := Kernel{Scale: 0.25, Masks: []Mask{{}, {Selects: true, HidesIf: true, Fill: kernels.Number(math.Inf(-1))}}}
	bias := operands.Random(5, tensor.BFloat16, heads, queryCount, keyCount)
	newProblem(kernel, bias, maskOf(tensor.Bool, causal, 0, 1)).check(t, 1e-4)
}

func TestALaterMaskMayPutBackWhatAnEarlierOneHid(t *testing.T) {
	padding := maskOf(tensor.Bool, func(_, _, key int) bool { return key >= 80 && key < 130 }, 0, 1)
	for _, fill := range []kernels.Number{0, -1e9} {
		kernel := Kernel{Scale: 0.25, Masks: []Mask{{}, {Selects: true, HidesIf: true, Fill: fill}}}
		newProblem(kernel, maskOf(tensor.Float32, causal, 0, math.Inf(-1)), padding).check(t, 1e-4)
	}
}

func TestASubtractedMask(t *testing.T) {
	kernel := Kernel{Scale: 0.25, Masks: []Mask{{Subtracts: true}}}
	newProblem(kernel, maskOf(tensor.Float32, causal, 0, 1e9)).check(t, 1e-4)
}

func TestAScoreThatOutweighsItsMaskIsNotSkipped(t *testing.T) {
	p := newProblem(Kernel{Scale: 1, Masks: []Mask{{}}}, maskOf(tensor.Float32, causal, 0, -10_000))
	p.q = operands.Of(tensor.Float32, heads, queryCount, keyWidth, func(_, _, _ int) float64 { return 1 })
	p.k = operands.Of(tensor.Float32, heads, keyCount, keyWidth, func(_, key, _ int) float64 {
		return float64(key / (keyCount - 1) * 1000)
	})
	p.check(t, 1e-2)
}

func TestAMaskOfAnotherShapeIsRefused(t *testing.T) {
	p := newProblem(Kernel{Masks: []Mask{{}}})
	tensors := operands.List(p.q, p.k, p.v, operands.Unset(heads, queryCount, 1), operands.Unset(heads, queryCount, valueWidth))
	if err := p.Run(tensors, parallel.Alone); !errors.Is(err, kernels.ErrMisfit) {
		t.Errorf("got %v", err)
	}
}

func TestPairsOfBFloat16(t *testing.T) {
	for name, sees := range visibilities {
		t.Run(name, func(t *testing.T) {
			p := newProblem(Kernel{Scale: 0.25, Masks: []Mask{{}}, InPairs: true}, maskOf(tensor.Float32, sees, 0, lowest))
			p.q = operands.Random(1, tensor.BFloat16, heads, queryCount, keyWidth)
			p.g = operands.Random(4, tensor.BFloat16, heads, queryCount, valueWidth)
			p.check(t, 0.04)
		})
	}
}
