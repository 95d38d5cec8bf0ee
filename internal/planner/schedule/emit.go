package schedule

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/system/generic"
)

type emitter struct {
	plan *Plan
	// slots gives each value's slot, by its ID.
	slots map[int]int
	steps []Step
}

func newEmitter(graph *ir.Graph) *emitter {
	return &emitter{plan: &Plan{Graph: graph}, slots: make(map[int]int, graph.ValueCount())}
}

func (e *emitter) newSlot(slot Slot) int {
	e.plan.Slots = append(e.plan.Slots, slot)
	return len(e.plan.Slots) - 1
}

func (e *emitter) slotOf(value *ir.Value) int {
	if slot, known := e.slots[value.ID]; known {
		return slot
	}
	slot := Slot{Value: value}
	if value.Kept != nil {
		slot.Weight = value.Kept.Name
	}
	if viewed := value.Viewed(); viewed != nil {
		slot.Weight = e.plan.Slots[e.slotOf(viewed)].Weight
	}
	e.slots[value.ID] = e.newSlot(slot)
	return e.slots[value.ID]
}

func (e *emitter) slotsOf(values []*ir.Value) []int {
	slots := make([]int, len(values))
	for position, value := range values {
		slots[position] = e.slotOf(value)
	}
	return slots
}

func (e *emitter) emitAll(region *ir.Region) []Step {
	e.steps = nil
	e.region(region)
	return e.steps
}

func (e *emitter) region(region *ir.Region) {
	for node := range region.Nodes() {
		switch node.Kind {
		case ir.If:
			e.branch(node)
		case ir.Loop:
			e.loop(node)
		case ir.Yield, ir.Return:
		default:
			step := Step{Kind: node.Kind, Node: node, Args: e.slotsOf(node.Args()), Results: e.slotsOf(node.Results)}
			for _, write := range node.Writes {
				e.slots[write.Updated.ID] = step.Args[write.Position]
			}
			if node.Inner != nil {
				step.Inner = of(node.Inner, generic.Map(step.Args, func(slot int) string { return e.plan.Slots[slot].Weight }))
			}
			e.steps = append(e.steps, step)
		}
	}
}

// jump returns its position, so that a forward one can be given its target later.
func (e *emitter) jump(node *ir.Node, condition, target int) int {
	e.steps = append(e.steps, Step{Kind: Jump, Node: node, Args: []int{condition}, Target: target})
	return len(e.steps) - 1
}

func (e *emitter) moveAll(node *ir.Node, from, to []int) {
	for position := range to {
		if from[position] != to[position] {
			e.steps = append(e.steps, Step{Kind: Move, Node: node, Args: []int{from[position]}, Results: []int{to[position]}})
		}
	}
}

func (e *emitter) branch(node *ir.Node) {
	then, otherwise := node.Regions[0], node.Regions[1]
	toOtherwise := e.jump(node, e.slotOf(node.Args()[0]), 0)
	e.side(node, then)
	toEnd := e.jump(node, e.slotOf(e.plan.Graph.Literal(false)), 0)
	e.steps[toOtherwise].Target = len(e.steps)
	e.side(node, otherwise)
	e.steps[toEnd].Target = len(e.steps)
}

func (e *emitter) side(branch *ir.Node, region *ir.Region) {
	e.region(region)
	e.moveAll(branch, e.slotsOf(region.Last().Args()), e.slotsOf(branch.Results))
}

// loop keeps each carried value in one slot, which holds the result once the loop ends.
func (e *emitter) loop(node *ir.Node) {
	first := e.slotsOf(node.Args())
	carried := e.slotsOf(node.Carried)
	e.moveAll(node, first, carried)
	start := len(e.steps)
	e.region(node.Regions[0])

	yielded := e.slotsOf(node.Regions[0].Last().Args())
	e.setAside(node, yielded, carried)
	e.moveAll(node, yielded, carried)
	e.jump(node, yielded[len(carried)], start)
	for position, result := range node.Results {
		e.slots[result.ID] = carried[position]
	}
}

// setAside moves to new slots the yielded values that the moves into other carried slots would overwrite.
func (e *emitter) setAside(loop *ir.Node, yielded, carried []int) {
	for position, slot := range yielded {
		// Carried slots were numbered in order.
		place, isCarried := slices.BinarySearch(carried, slot)
		if isCarried && place != position {
			aside := e.newSlot(e.plan.Slots[slot])
			e.moveAll(loop, []int{slot}, []int{aside})
			yielded[position] = aside
		}
	}
}
