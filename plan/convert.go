package plan

import (
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/passes"
	"executorch_go/internal/planner/schedule"
	"executorch_go/program"
	"executorch_go/tensor"
)

// planOf copies a schedule into this package's types, which stay as they are while the graph behind them changes.
func planOf(scheduled *schedule.Plan, method *program.Method) *Plan {
	p := &Plan{Static: scheduled.Static}
	indexOf := indexFinder(method)
	for _, slot := range scheduled.Slots {
		p.Slots = append(p.Slots, slotOf(slot, indexOf(slot.Value)))
	}
	for position, slot := range scheduled.Inputs {
		input := scheduled.Graph.Inputs[position]
		p.Inputs = append(p.Inputs, Input{Slot: slot, Written: input != nil && input.Kept.Written})
	}
	for position, slot := range scheduled.Outputs {
		p.Outputs = append(p.Outputs, Output{Slot: slot, Live: scheduled.Graph.Outputs[position].IsState})
	}
	for _, step := range scheduled.Setup {
		p.Setup = append(p.Setup, p.stepOf(step))
	}
	for _, step := range scheduled.Steps {
		p.Steps = append(p.Steps, p.stepOf(step))
	}
	return p
}

// indexFinder returns a function that gives a value's index in the method, or 0 for one that lowering made up.
func indexFinder(method *program.Method) func(*ir.Value) int {
	byTensor := map[*program.Tensor]int{}
	for index, value := range method.Values {
		if value.Tensor != nil {
			byTensor[value.Tensor] = index
		}
	}
	return func(value *ir.Value) int {
		if value.Kept != nil {
			return value.Kept.Index
		}
		if node := value.Maker(ir.Scalar); node != nil {
			args := method.Instructions[node.Instruction].Args
			return args[len(args)-1]
		}
		return byTensor[value.Tensor]
	}
}

func slotOf(scheduled schedule.Slot, index int) Slot {
	value := scheduled.Value
	slot := Slot{Literal: value.Literal, Tensor: value.Tensor, Value: index, Weight: scheduled.Weight}
	if !scheduled.IsTemporary() {
		slot.Kind = SlotKind(value.Origin)
	}
	if value.Origin == ir.State {
		slot.Shared = value.Kept.Shared
		slot.Trainable = value.Kept.Trainable
		slot.Written = value.Kept.Written
	}
	return slot
}

func (p *Plan) stepOf(scheduled schedule.Step) Step {
	node := scheduled.Node
	step := Step{
		Kind:        Kind(scheduled.Kind),
		Operator:    node.Operator,
		Args:        scheduled.Args,
		Results:     scheduled.Results,
		Free:        scheduled.Free,
		Spread:      node.Spread,
		Layouts:     make([]*tensor.Layout, len(scheduled.Results)),
		Large:       passes.IsLargeProduct(node),
		Limit:       scheduled.Limit(),
		Target:      scheduled.Target,
		Instruction: node.Instruction,
	}
	// A loop's stack starts as nothing.
	movesNoTensor := scheduled.Kind == schedule.Move && p.Slots[step.Args[0]].Tensor == nil
	for position, slot := range step.Results {
		if declared := p.Slots[slot].Tensor; declared != nil && !movesNoTensor {
			step.Layouts[position] = &declared.Layout
		}
	}
	if step.Kind == Operator {
		for _, write := range node.Writes {
			step.Writes = append(step.Writes, write.Position)
		}
	}
	return step
}
