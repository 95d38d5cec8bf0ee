package memory

import (
	"math"
	"slices"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/fixtures/methods"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/passes"
	"executorch_go/internal/planner/schedule"
	"executorch_go/internal/system"
	"executorch_go/tensor"
)

const (
	layers = 16
	length = 1 << 28
	// tensorBytes is so large that all else rounds to nothing.
	tensorBytes = 4 * length
)

// chain plans a forward pass of one operator, and a backward pass that reads each of its results.
func chain(operator string) *Planner {
	var b methods.Builder
	made := []int{b.Input(b.Dynamic(length))}
	for layer := range layers {
		made = append(made, b.Call(operator, b.Dynamic(length), made[layer]))
	}
	loss := b.Call(ops.Sum, b.Tensor(), made[layers], b.Ints(0), b.Bool(false))
	gradient := made[layers]
	for layer := layers - 1; layer >= 0; layer-- {
		gradient = b.Call(ops.Mul, b.Dynamic(length), gradient, made[layer])
	}
	b.Outputs = []int{loss, gradient}
	p := plannerOf(&b)
	// As if parameters of one tensor's size had gradients from an earlier call.
	p.gradientBytes += tensorBytes
	return p
}

func TestOnlyAGradientOfFixedShapeOutlivesItsCall(t *testing.T) {
	for isFixed, want := range map[bool]int64{true: tensorBytes, false: 0} {
		var b methods.Builder
		shaped := func() int { return b.Dynamic(length) }
		if isFixed {
			shaped = func() int { return b.Tensor(length) }
		}
		x := b.Input(shaped())
		b.Outputs = []int{b.Call(ops.Sum, b.Tensor(), x, b.Ints(0), b.Bool(false)), b.Call(ops.Mul, shaped(), x, x)}
		if got := plannerOf(&b).gradientBytes; got != want {
			t.Errorf("fixed %v: %d bytes are counted", isFixed, got)
		}
	}
}

// plannerOf takes the second output for a gradient.
func plannerOf(b *methods.Builder) *Planner {
	graph := fixtures.Must(lower.Method(&b.Method, lower.Options{}))
	graph.Outputs[1].IsGradient = true
	passes.Run(graph, passes.Runner{})
	return New(schedule.Of(graph), Options{})
}

// checkOrder sees that each step finds its arguments, and that only the outputs are left.
func checkOrder(t *testing.T, p *Planner, order []Step) {
	isSet := map[int]bool{}
	for _, next := range order {
		for _, arg := range p.steps[next.Number].args {
			if p.slots[arg].maker != none && !isSet[arg] {
				t.Fatalf("step %d reads the empty slot %d", next.Number, arg)
			}
		}
		for _, result := range p.steps[next.Number].results {
			isSet[result] = true
		}
		for _, slot := range next.Free {
			delete(isSet, slot)
		}
	}
	if len(isSet) != 2 || !isSet[p.outputs[0]] || !isSet[p.outputs[1]] {
		t.Fatalf("%v are left", isSet)
	}
}

func TestThePeakFollowsTheInputs(t *testing.T) {
	p := chain("aten::sin.out")
	whole, half := p.Fit(nil, 1, math.MaxInt64), p.Fit([][]int64{{length / 2}}, 1, math.MaxInt64)
	// The gradients of an earlier call do not shrink.
	if whole.Peak/tensorBytes != layers+2 || half.Peak/(tensorBytes/2) != layers+3 || whole.Steps != nil || !p.IsExact {
		t.Errorf("got %+v and %+v", whole, half)
	}
}

func TestALowerLimitRepeatsMore(t *testing.T) {
	p := chain("aten::sin.out")
	least, steps := p.Fit(nil, 1, 0), len(p.steps)
	// Keeping every fourth takes 8 tensors, and the gradients two more.
	if least.Peak/tensorBytes > 10 || p.Fit(nil, 1, least.Peak).Peak != least.Peak {
		t.Errorf("the least peak is %d tensors", least.Peak/tensorBytes)
	}
	const withSlack = tensorBytes + tensorBytes/betweenTrimsShare
	for limit := int64(layers+2) * withSlack; limit >= least.Peak; limit -= withSlack {
		fitted := p.Fit(nil, 1, limit)
		if fitted.Peak > limit || len(fitted.Steps) <= steps {
			t.Errorf("for %d bytes, %d steps take %d", limit, len(fitted.Steps), fitted.Peak)
		}
		checkOrder(t, p, fitted.Steps)
		steps = len(fitted.Steps)
	}
}

func TestOnlyWhatAsksTheAllocatorForMuchIsTrimmedFor(t *testing.T) {
	p := chain("aten::sin.out")
	trimsFor := func(elements int64) (count int) {
		steps := p.Fit([][]int64{{elements}}, 1, 0).Steps
		if len(steps) <= len(p.steps) {
			t.Fatalf("nothing is repeated for %d elements", elements)
		}
		for _, next := range steps {
			if next.Trims {
				count++
			}
		}
		return count
	}
	// At the full length, each tensor is about a tenth of the peak.
	if few, some, many := trimsFor(1<<16), trimsFor(length/16), trimsFor(length); few != 0 || some == 0 || many < max(2*some, 2*layers) {
		t.Errorf("got %d, %d and %d trims", few, some, many)
	}
}

func TestACallNearItsLimitIsTrimmedButRepeatsNothing(t *testing.T) {
	p := chain("aten::sin.out")
	own := p.Fit(nil, 1, math.MaxInt64)
	near, far := p.Fit(nil, 1, own.Peak+own.Peak/8), p.Fit(nil, 1, 2*own.Peak)
	trims := slices.ContainsFunc(near.Steps, func(next Step) bool { return next.Trims })
	if !trims || len(near.Steps) != len(p.steps) || near.Peak <= own.Peak || far.Steps != nil {
		t.Errorf("got %+v and %+v", near, far)
	}
	checkOrder(t, p, near.Steps)
}

func TestATightLimitHasRoomForWhatTheAllocatorKeeps(t *testing.T) {
	p := chain("aten::sin.out")
	// The gradients of an earlier call would hide the smaller sizes.
	p.gradientBytes = 0
	for elements, wantSlack := range map[int64]func(inUse int64) int64{
		length:  func(inUse int64) int64 { return inUse / betweenTrimsShare },
		1 << 20: func(int64) int64 { return leastBetweenTrimsBytes },
		// Half of the plan's own peak is all that the allocator could keep.
		1 << 19: func(int64) int64 { return p.Fit([][]int64{{1 << 19}}, 1, math.MaxInt64).Peak / 2 },
		1 << 10: func(int64) int64 { return 0 },
	} {
		inputs := [][]int64{{elements}}
		for _, limit := range []int64{0, p.Fit(inputs, 1, math.MaxInt64).Peak - 1} {
			fitted := p.Fit(inputs, 1, limit)
			inUse := p.sizedBy(ir.MeasureFor(inputs), 1).scheduleOf(fitted.Steps).Peak
			if slack := fitted.Peak - inUse; slack != wantSlack(inUse) {
				t.Errorf("%d elements under %d bytes: %d are left beside %d", elements, limit, slack, inUse)
			}
		}
	}
}

func TestOneDNNsCachesCountWhereItGetsTheProducts(t *testing.T) {
	peakWith := func(isNative bool, dtype tensor.DType) int64 {
		var b methods.Builder
		x, y := b.Input(b.Tensor(8, 8)), b.Tensor(8, 8)
		b.Values[x].Tensor.DType, b.Values[y].Tensor.DType = dtype, dtype
		b.Outputs = []int{x, b.Call(ops.MM, y, x, x)}
		plan := schedule.Of(fixtures.Must(lower.Method(&b.Method, lower.Options{})))
		return New(plan, Options{Processor: system.Processor{RunsKernels: true, NativeBFloat16: isNative}}).Fit(nil, 1, math.MaxInt64).Peak
	}
	for dtype, more := range map[tensor.DType]int64{tensor.BFloat16: oneDNNBytes, tensor.Float32: 0} {
		if got := peakWith(true, dtype) - peakWith(false, dtype); got != more {
			t.Errorf("%v takes %d more bytes", dtype, got)
		}
	}
}

// Each layer has a wide product, and adds to a residual that is far cheaper to make again.
func TestResidualsAreNotDroppedAtTheCostOfWholeLayers(t *testing.T) {
	const rows, narrow, wide, depth = 1 << 16, 1 << 10, 1 << 13, 32
	var b methods.Builder
	up, down := b.Weight("up", narrow, wide), b.Weight("down", wide, narrow)
	residuals, hidden := []int{b.Input(b.Tensor(rows, narrow))}, []int{}
	for layer := range depth {
		hidden = append(hidden, b.Call(ops.MM, b.Tensor(rows, wide), residuals[layer], up))
		part := b.Call(ops.Slice, b.Tensor(rows, narrow), hidden[layer], b.Int(1), b.Int(0), b.Int(narrow), b.Int(1))
		residuals = append(residuals, b.Call(ops.Add, b.Tensor(rows, narrow), residuals[layer], part, b.Int(1)))
	}
	loss := b.Call(ops.Sum, b.Tensor(), residuals[depth], b.Ints(0, 1), b.Bool(false))
	gradient := residuals[depth]
	for layer := depth - 1; layer >= 0; layer-- {
		gradient = b.Call(ops.Mul, b.Tensor(rows, narrow), gradient, residuals[layer])
		gradient = b.Call(ops.Mul, b.Tensor(rows, narrow), gradient, b.Call(ops.MM, b.Tensor(rows, narrow), hidden[layer], down))
	}
	b.Outputs = []int{loss, gradient}

	// Keeping just the residuals runs no step more than twice, and segments of them need a third run.
	const residualBytes, ofOneLayer = 4 * rows * narrow, wide/narrow + 4
	p := plannerOf(&b)
	for residuals, wantRuns := range map[int64]int{depth + 4: 2, depth / 2: 3, depth / 3: 3} {
		limit := (residuals + ofOneLayer) * residualBytes
		fitted := p.Fit(nil, 1, limit)
		runs := make([]int, len(p.steps))
		for _, next := range fitted.Steps {
			runs[next.Number]++
		}
		if fitted.Peak > limit || slices.Max(runs) != wantRuns {
			t.Errorf("for %d residuals, the peak is %d, with %d runs", residuals, fitted.Peak/residualBytes-ofOneLayer, slices.Max(runs))
		}
		checkOrder(t, p, fitted.Steps)
	}
}

func TestAnOperatorThatMayBeRandomIsNotRepeated(t *testing.T) {
	for _, operator := range []string{"aten::poisson.out", "custom::sin.out", ops.Dropout} {
		if p := chain(operator); len(p.Fit(nil, 1, 0).Steps) > len(p.steps) {
			t.Errorf("%s is repeated", operator)
		}
	}
}
