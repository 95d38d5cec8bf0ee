package memory

import (
	"slices"

	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/schedule"
	"executorch_go/internal/planner/tiling"
)

const (
	// Fewer mapped weights than this are not worth releasing.
	leastReleasedBytes = 16 << 20
	// This much is read before it is needed. It is a layer of a model with 4 billion weights in 16 bits.
	readAheadBytes = 256 << 20
)

// Weights describes the constants that a plan maps.
type Weights struct {
	Bytes int64 `json:"bytes"`
	// BytesAtOnce is the most of them that is resident in a call that releases them.
	BytesAtOnce int64 `json:"bytes_at_once"`
}

// Advice is for a call that does not keep its mapped weights resident. It names them by their slots.
type Advice struct {
	// After is the number of the schedule's steps that run before it.
	After     int   `json:"after"`
	Release   []int `json:"release,omitempty"`
	ReadAhead []int `json:"read_ahead,omitempty"`
}

// weightUse is the constants that a step reads.
type weightUse struct {
	slots []int
	// isSparse means that values choose the parts that it reads, as in a lookup.
	isSparse bool
}

func (p *Planner) noteWeights(plan *schedule.Plan) {
	slotOf := map[*ir.Value]int{}
	for number, held := range plan.Slots {
		if held.Value.Origin == ir.Constant {
			slotOf[held.Value] = number
			p.slots[number].mappedBytes = held.Value.Tensor.Bytes()
			p.Weights.Bytes += held.Value.Tensor.Bytes()
		}
	}
	for position, planned := range plan.Steps {
		use := &p.steps[position].weights
		for _, constant := range constantsReadBy(planned) {
			use.slots = append(use.slots, slotOf[constant])
		}
		use.isSparse = isSparse(planned.Node)
		p.Weights.BytesAtOnce = max(p.Weights.BytesAtOnce, mappedAtOnce(planned))
	}
	if p.Weights.Bytes < leastReleasedBytes {
		p.Weights.BytesAtOnce = p.Weights.Bytes
	}
}

func constantsReadBy(planned schedule.Step) (constants []*ir.Value) {
	if kind := planned.Kind; kind != ir.Operator && kind != ir.Kernel && kind != ir.Convert && kind != ir.Copy && kind != ir.Dense {
		return nil
	}
	isListed := map[*ir.Value]bool{}
	var visit func(value *ir.Value)
	visit = func(value *ir.Value) {
		switch {
		case value.Outermost() != value:
			visit(value.Outermost())
		case value.Viewed() != nil, value.Maker(ir.Dense) != nil:
			visit(value.Node.Arg(0))
		case value.Origin == ir.Constant && !isListed[value]:
			isListed[value] = true
			constants = append(constants, value)
		}
		for _, item := range match.Items(value) {
			visit(item)
		}
	}
	for _, arg := range planned.Node.Args() {
		visit(arg)
	}
	return constants
}

func isSparse(node *ir.Node) bool {
	tiles, isTiled := node.Settings.(*tiling.Settings)
	isLookup := node.Operator == ops.Embedding || node.Kernel == ops.PackedRowsKernel || isTiled && tiles.LooksUp
	return isLookup || node.Kernel == product.ExpertsName
}

// mappedAtOnce allows for the kernels that release their weights part by part.
func mappedAtOnce(planned schedule.Step) (bytes int64) {
	if tiles, isTiled := planned.Node.Settings.(*tiling.Settings); isTiled {
		if tiles.Releases != nil {
			return tiles.MappedBytes
		}
		for _, inner := range planned.Inner.Steps {
			bytes = max(bytes, mappedAtOnce(inner))
		}
		return bytes
	}
	for _, constant := range constantsReadBy(planned) {
		bytes += constant.Tensor.Bytes()
	}
	if experts, hasExperts := planned.Node.Settings.(*product.Experts); hasExperts {
		return bytes / max(1, experts.Shape[0])
	}
	return bytes
}

// adviceFor releases each weight after a step has read it, and keeps reading a fixed number of bytes ahead.
func (p *Planner) adviceFor(order []Step) (advice []Advice) {
	if p.Weights.Bytes < leastReleasedBytes {
		return nil
	}
	useAt := func(position int) weightUse { return p.steps[order[position].Number].weights }
	bytesAt := func(position int) (bytes int64) {
		if use := useAt(position); !use.isSparse {
			for _, slot := range use.slots {
				bytes += p.slots[slot].mappedBytes
			}
		}
		return bytes
	}
	// The weights of the steps from the next to run up to unread have been asked for, and take pending bytes.
	var pending int64
	unread := 0
	for done := 0; done <= len(order); done++ {
		next := Advice{After: done}
		if done > 0 {
			next.Release = useAt(done - 1).slots
			pending -= bytesAt(done - 1)
		}
		for ; unread < len(order) && pending < readAheadBytes; unread++ {
			if bytes := bytesAt(unread); bytes > 0 {
				next.ReadAhead = slices.Concat(next.ReadAhead, useAt(unread).slots)
				pending += bytes
			}
		}
		if next.Release != nil || next.ReadAhead != nil {
			advice = append(advice, next)
		}
	}
	return advice
}
