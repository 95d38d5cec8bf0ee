package memory

import (
	"math"
	"slices"
	"testing"

	"executorch_go/internal/fixtures/methods"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

// layered looks rows up, multiplies by some square weights, and then by their transposes.
func layered(width int64) *Planner {
	var b methods.Builder
	tokens := b.Input(b.Tensor(4))
	b.Declared(tokens).DType = tensor.Int64
	x := b.Call(ops.Embedding, b.Tensor(4, width), b.Weight("table", 2*width, width), tokens)
	var weights []int
	for layer := range layers {
		weights = append(weights, b.Weight(string(rune('a'+layer)), width, width))
		x = b.Call(ops.MM, b.Tensor(4, width), x, weights[layer])
	}
	loss := b.Call(ops.Sum, b.Tensor(), x, b.Ints(0, 1), b.Bool(false))
	for _, weight := range slices.Backward(weights) {
		x = b.Call(ops.MM, b.Tensor(4, width), x, b.Call(ops.Permute, b.Tensor(width, width), weight, b.Ints(1, 0)))
	}
	b.Outputs = []int{loss, x}
	return plannerOf(&b)
}

func TestEachWeightIsReadAheadOfItsUseAndReleasedAfterIt(t *testing.T) {
	const width = 4096
	const weightBytes = 4 * width * width
	p := layered(width)
	if want := (Weights{Bytes: (layers + 2) * weightBytes, BytesAtOnce: 2 * weightBytes}); p.Weights != want {
		t.Errorf("got %+v", p.Weights)
	}
	var ahead, released []int
	for _, advice := range p.Fit(nil, 1, math.MaxInt64).Advice {
		if advice.After > 0 && !slices.Equal(advice.Release, p.steps[advice.After-1].weights.slots) {
			t.Errorf("%+v follows a step that reads other weights", advice)
		}
		ahead, released = append(ahead, advice.ReadAhead...), append(released, advice.Release...)
		// The table is released, but not read ahead.
		if lead := len(ahead) - max(0, len(released)-1); len(ahead) < 2*layers && lead != readAheadBytes/weightBytes {
			t.Errorf("after %d steps, %d weights are on their way", advice.After, lead)
		}
	}
	if len(ahead) != 2*layers || !slices.Equal(ahead, released[1:]) {
		t.Errorf("%v are read ahead, and %v released", ahead, released)
	}
}

func TestSmallWeightsGetNoAdvice(t *testing.T) {
	if p := layered(64); p.Fit(nil, 1, 0).Advice != nil || p.Weights.BytesAtOnce != p.Weights.Bytes {
		t.Errorf("got %+v", p.Weights)
	}
}
