// Package memory predicts how much a call of a plan needs, and chooses what to compute again when that is too much.
package memory

import (
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/schedule"
	"executorch_go/internal/planner/tiling"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
)

// Options describe the runner.
type Options struct {
	// PooledBytes is the size from which the result of a kernel comes from the runner's arena. It is 0 if there is none.
	PooledBytes int64
	Processor   system.Processor
}

// Planner holds what it needs of a plan, which is far less than the graph.
type Planner struct {
	options Options
	slots   []slot
	steps   []step
	outputs []int
	// forward is the number of steps before the backward pass. It is 0 if nothing can be repeated.
	forward int
	// bounds are the largest shapes of the inputs.
	bounds [][]int64
	// HeldBytes is what the model holds before a call.
	HeldBytes int64
	Weights   Weights
	// gradientBytes is for the gradients of earlier calls, which those of this one are added to.
	gradientBytes int64
	oneDNNBytes   int64
	// IsExact means that every size follows from those of the inputs.
	IsExact bool
	// ShapesVary means that a step may see other shapes in each call.
	ShapesVary bool
}

type slot struct {
	shape []ir.Size
	// elementBytes is 0 unless the slot's step allocates it. Otherwise it keeps alive the memory of those in shows.
	elementBytes int64
	shows        []int
	// maker is the step that sets it, or none.
	maker int
	// mayBePooled is true of a kernel's result that stays inside the call.
	mayBePooled bool
	// mappedBytes is set for a constant.
	mappedBytes int64
}

const none = -1

type step struct {
	args, results, free    []int
	isRepeatable, isRandom bool
	// A product has the depth of its factors, and a native kernel knows its own effort.
	depth  *ir.Size
	kernel *kernels.Call
	// working is what a product of ours needs beside its result.
	working kernels.Effort
	// skipping is set for a product that gathers the live tokens, which its last argument lists.
	skipping *product.Skipping
	// provider computes it, if it has many rows.
	provider product.Provider
	// demand is set for a recurrence, and for a product with experts.
	demand func(ir.Measure) demand
	// tiles and tileCount are set for the kernel that runs an inner plan in tiles.
	tiles     *Planner
	tileCount func(ir.Measure) int64
	// summed has the results that those tiles add up, in float32.
	summed  []int
	weights weightUse
}

const (
	// bytesPerStep is about what a loaded program and its plans hold for each step, as measured on SmolLM2.
	bytesPerStep = 18 << 10
	// runtimeBytes is for Go itself, the code that a call first touches, and the allocators' own slack.
	runtimeBytes = 16 << 20
)

// New reads a plan.
func New(plan *schedule.Plan, options Options) *Planner {
	p := newPlanner(plan, options)
	p.HeldBytes = runtimeBytes + bytesPerStep*int64(len(plan.Steps))
	if slices.ContainsFunc(plan.Steps, func(s schedule.Step) bool { return reachesOneDNN(s.Node, options.Processor) }) {
		p.oneDNNBytes = oneDNNBytes
	}
	for position, output := range plan.Graph.Outputs {
		// One of a varying shape is an input's, which no later call adds to.
		if value := plan.Slots[plan.Outputs[position]].Value; output.IsGradient && value.Tensor != nil && !value.IsDynamic() {
			p.gradientBytes += value.Tensor.Bytes()
		}
	}
	for _, input := range plan.Graph.Inputs {
		var bounds []int64
		if input != nil {
			bounds = input.Tensor.Sizes
		}
		p.bounds = append(p.bounds, bounds)
	}
	for _, held := range plan.Slots {
		value := held.Value
		isMadeAtLoad := value.Node != nil && value.Node.Region() == plan.Graph.Setup && value.Tensor != nil && !value.Node.IsView()
		if value.Origin == ir.State || isMadeAtLoad {
			p.HeldBytes += value.Tensor.Bytes()
		}
	}
	p.noteWeights(plan)
	isStraight := !slices.ContainsFunc(plan.Steps, func(s schedule.Step) bool { return s.Kind == schedule.Jump })
	if last := plan.Graph.LastForward(); isStraight && !plan.Graph.HasWrites() {
		p.forward = 1 + slices.IndexFunc(plan.Steps, func(s schedule.Step) bool { return s.Node == last })
	}
	p.IsExact = p.IsExact && isStraight
	// Tiles leave out the rows whose labels are ignored.
	p.ShapesVary = !plan.Static || slices.ContainsFunc(plan.Steps, mayLeaveOutRows)
	return p
}

func mayLeaveOutRows(planned schedule.Step) bool {
	settings, isTiled := planned.Node.Settings.(*tiling.Settings)
	return isTiled && settings.SkipsRows
}

func newPlanner(plan *schedule.Plan, options Options) *Planner {
	p := &Planner{options: options, slots: make([]slot, len(plan.Slots)), outputs: plan.Outputs, IsExact: true}
	for number, held := range plan.Slots {
		p.slots[number] = slot{shape: held.Value.Shape(), maker: none}
	}
	strides := newStrides(plan.Graph)
	for position, planned := range plan.Steps {
		p.steps = append(p.steps, p.stepOf(planned))
		for _, number := range planned.Results {
			made, value := &p.slots[number], plan.Slots[number].Value
			made.maker = position
			made.mayBePooled = planned.Kind == ir.Kernel && !plan.Slots[number].IsHandedOut
			switch {
			case planned.Kind == ir.List, planned.Kind == schedule.Move:
				made.shows = planned.Args
			case value.Tensor == nil:
			case strides.isView(value):
				made.shows = planned.Args[:1]
			default:
				made.elementBytes = value.Tensor.DType.Size()
				// A mask's edges are small, unless it is full of holes.
				p.IsExact = p.IsExact && (plan.Graph.CanCompute(made.shape...) || planned.Node.Kernel == tiling.EdgesName)
			}
		}
	}
	return p
}

func (p *Planner) stepOf(planned schedule.Step) step {
	node, op := planned.Node, planned.Node.Op()
	s := step{args: planned.Args, results: planned.Results, free: planned.Free, demand: demandOf(node)}
	s.isRandom = node.Kernel == ops.NoiseKernel
	s.isRepeatable = node.IsPure() || s.isRandom
	if op.Shape == ops.Multiplied && node.Arg(op.Product.Left).Rank() > 0 {
		left := node.Arg(op.Product.Left).Shape()
		s.depth = &left[len(left)-1]
	}
	switch settings := node.Settings.(type) {
	case kernels.Call:
		s.kernel = &settings
	case *product.Kernel:
		s.working, s.skipping = settings.Working(), settings.Skipping
		s.provider = settings.Choice.Many
	case *product.Experts:
		s.working = settings.Products[0].Working()
	case *tiling.Settings:
		s.tiles = newPlanner(planned.Inner, p.options)
		s.tileCount = tiling.Counter(node)
		for position, dim := range settings.Results {
			if dim == tiling.Summed {
				s.summed = append(s.summed, planned.Results[position])
			}
		}
	}
	return s
}

// sized is a planner with the sizes of one call.
type sized struct {
	*Planner
	bytes []int64
	// costs and scratch have an entry for each step. Scratch is what it needs beside its results.
	costs   []float64
	scratch []usage
	// working is the most that native kernels need. They keep it between calls.
	working int64
	// mostSlack bounds what a peak includes for the freed memory that the allocator keeps. It is 0 far from a limit.
	mostSlack int64
}

// usage is bytes in the arena, and bytes from PyTorch's allocator. Neither reuses what the other has freed.
// Remade is the part of both that repeated steps have made.
type usage struct{ pooled, other, remade int64 }

// What one element costs a step that is no product, in the operations that a product does in that time.
const passCost, randomCost = 32, 256

// Go's collector lets its heap grow to this many times what is in use.
const collectorShare = 2

// mostBytes keeps sums of sizes from overflowing.
const mostBytes = 1 << 46

func (p *Planner) sizedBy(measure ir.Measure, threads int) *sized {
	s := &sized{Planner: p, bytes: make([]int64, len(p.slots)), costs: make([]float64, len(p.steps)), scratch: make([]usage, len(p.steps))}
	shapeOf := func(number int) []int64 { return generic.Map(p.slots[number].shape, measure) }
	for position, planned := range p.steps {
		var elements float64
		for _, number := range planned.results {
			bytes := p.slots[number].elementBytes
			for _, size := range p.slots[number].shape {
				bytes = min(ir.SaturatingProduct(bytes, measure(size)), mostBytes)
			}
			s.bytes[number] = bytes
			elements += float64(bytes / max(1, p.slots[number].elementBytes))
		}
		switch {
		case planned.tiles != nil:
			s.addTiles(position, planned.tiles.sizedBy(measure, threads), planned.tileCount(measure))
		case planned.kernel != nil:
			effort := planned.kernel.Kernel.Effort(generic.Map(slices.Concat(planned.args[:planned.kernel.Operands], planned.results), shapeOf))
			s.costs[position] = effort.Operations
			s.addWorking(effort, threads)
		case planned.demand != nil:
			demanded := planned.demand(measure)
			s.costs[position], s.scratch[position] = demanded.operations, demanded.scratch
			s.addWorking(planned.working, threads)
		case planned.depth != nil:
			s.costs[position] = 2 * elements * float64(measure(*planned.depth))
			s.addWorking(planned.working, threads)
			if planned.skipping != nil {
				live := shapeOf(planned.args[len(planned.args)-1])
				s.scratch[position].pooled = min(live[0]*live[1], planned.skipping.TokensAtOnce) * planned.skipping.TokenBytes
			}
			if shape := shapeOf(planned.results[0]); len(shape) > 0 {
				width := shape[len(shape)-1]
				s.scratch[position].pooled += planned.provider.Scratch(int64(elements)/max(1, width), measure(*planned.depth), width)
			}
		case planned.isRandom:
			s.costs[position] = elements * randomCost
		default:
			s.costs[position] = elements * passCost
		}
	}
	return s
}

func (s *sized) addWorking(effort kernels.Effort, threads int) {
	s.working = max(s.working, collectorShare*(effort.SharedBytes+int64(threads)*effort.ThreadBytes))
}

func (s *sized) addTiles(position int, tile *sized, count int64) {
	for _, cost := range tile.costs {
		s.costs[position] += cost * float64(count)
	}
	s.scratch[position] = tile.simulate(tile.ownOrder())
	for _, result := range s.steps[position].summed {
		s.scratch[position].other += s.bytes[result] / max(1, s.slots[result].elementBytes) * floatBytes
	}
	s.working = max(s.working, tile.working)
}
