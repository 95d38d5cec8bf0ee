package pyext

import (
	"slices"

	"executorch_go/datamap"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/schedule"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
	"executorch_go/tensor"
)

// stepsMessage is all there is to an inner plan.
type stepsMessage struct {
	SlotCount   int            `json:"slot_count"`
	Literals    []literalSlot  `json:"literals,omitempty"`
	WeightNames map[int]string `json:"weight_names"`
	Inputs      []inputSlot    `json:"inputs,omitempty"`
	Outputs     []outputSlot   `json:"outputs,omitempty"`
	Steps       []stepMessage  `json:"steps"`
}

type planMessage struct {
	stepsMessage
	Method    string            `json:"method"`
	Variant   variant           `json:"variant"`
	Constants []constantMessage `json:"constants,omitempty"`
	Variables []variableMessage `json:"variables,omitempty"`
	Setup     []stepMessage     `json:"setup"`
	Static    bool              `json:"static"`
	// Presumed is empty if the plan suits any call.
	Presumed []presumedShape `json:"presumed,omitempty"`
	Memory   *memoryMessage  `json:"memory,omitempty"`
}

// presumedShape has the sizes that an input must have. Each negative one is the same length wherever it appears, and not 0.
type presumedShape struct {
	Position int     `json:"position"`
	Sizes    []int64 `json:"sizes"`
}

type literalSlot struct {
	mayBeLiteral
	Slot int `json:"slot"`
}

type constantMessage struct {
	Slot   int           `json:"slot"`
	Name   string        `json:"name"`
	Layout tensor.Layout `json:"layout"`
	// Start is absent for an empty tensor, and for state that starts as zeros.
	Start *rangeMessage `json:"start,omitempty"`
}

// variableMessage is filled anew for each call: with a parameter, a buffer, or one of those in place of a constant.
type variableMessage struct {
	constantMessage
	Key     weights.Key `json:"key"`
	Role    string      `json:"role" py:"Literal['parameter', 'buffer', 'stand_in']"`
	Shared  bool        `json:"shared"`
	Written bool        `json:"written"`
}

type inputSlot struct {
	Position int  `json:"position"`
	Slot     int  `json:"slot"`
	Written  bool `json:"written"`
}

type outputSlot struct {
	Slot    int  `json:"slot"`
	IsState bool `json:"is_state"`
}

func describePlan(request planRequest, p *program.Program, plan *schedule.Plan, data *datamap.Map) (*planMessage, error) {
	method := p.Methods[request.Method]
	message := &planMessage{
		Method:       method.Name,
		Variant:      request.Variant,
		stepsMessage: *describeSteps(plan),
		Setup:        describeAll(plan, plan.Setup),
		Static:       plan.Static,
		Presumed:     presumedShapes(plan.Graph),
		Memory:       request.Runner.addPlanner(plan),
	}
	for number, slot := range plan.Slots {
		if slot.IsTemporary() || slot.Value.Origin == ir.Literal {
			continue
		}
		if err := message.addWeight(number, slot.Value, method, data, request.IsLent); err != nil {
			return nil, err
		}
	}
	return message, nil
}

func describeSteps(plan *schedule.Plan) *stepsMessage {
	message := &stepsMessage{SlotCount: len(plan.Slots), WeightNames: map[int]string{}, Steps: describeAll(plan, plan.Steps)}
	for number, slot := range plan.Slots {
		if slot.Weight != "" {
			message.WeightNames[number] = slot.Weight
		}
		if slot.Value.Origin == ir.Literal {
			message.Literals = append(message.Literals, literalSlot{mayBeLiteral: describeLiteral(slot.Value.Literal), Slot: number})
		}
	}
	for position, input := range plan.Graph.Inputs {
		if input != nil {
			message.Inputs = append(message.Inputs, inputSlot{Position: position, Slot: plan.Inputs[position], Written: input.Kept.Written})
		}
	}
	for position, output := range plan.Graph.Outputs {
		message.Outputs = append(message.Outputs, outputSlot{Slot: plan.Outputs[position], IsState: output.IsState})
	}
	return message
}

func presumedShapes(graph *ir.Graph) (presumed []presumedShape) {
	var symbols []*ir.Symbol
	numbered := func(size ir.Size) int64 {
		if size.Symbol == nil {
			return size.Fixed
		}
		if !slices.Contains(symbols, size.Symbol) {
			symbols = append(symbols, size.Symbol)
		}
		return int64(-1 - slices.Index(symbols, size.Symbol))
	}
	for position, input := range graph.Inputs {
		if graph.Presumes && input != nil && input.IsDynamic() {
			presumed = append(presumed, presumedShape{Position: position, Sizes: generic.Map(input.Shape(), numbered)})
		}
	}
	return presumed
}

func (m *planMessage) addWeight(number int, value *ir.Value, method *program.Method, data *datamap.Map, isLent bool) error {
	kept := value.Kept
	slot := constantMessage{Slot: number, Name: kept.Name, Layout: value.Tensor.Layout}
	key := weights.KeyOf(method, value)
	if isLent && (kept.Trainable || kept.Varies) {
		key = weights.Key(kept.Name)
	} else {
		start, err := weights.StartOf(value, data)
		if err != nil {
			return err
		}
		slot.Start = describeRange(start)
	}
	variable := variableMessage{constantMessage: slot, Key: key, Shared: kept.Shared, Written: kept.Written}
	switch {
	case kept.Trainable:
		variable.Role = "parameter"
	case value.Origin == ir.State:
		variable.Role = "buffer"
	case kept.Varies:
		variable.Role = "stand_in"
	default:
		m.Constants = append(m.Constants, slot)
		return nil
	}
	m.Variables = append(m.Variables, variable)
	return nil
}

type stepMessage struct {
	Kind        ir.Kind `json:"kind" py:"str"`
	Instruction int     `json:"instruction"`
	Operator    string  `json:"operator,omitempty"`
	Kernel      string  `json:"kernel,omitempty"`
	Settings    any     `json:"settings,omitempty"`
	Args        []int   `json:"args,omitempty"`
	Results     []int   `json:"results,omitempty"`
	Free        []int   `json:"free,omitempty"`
	Spread      bool    `json:"spread,omitempty"`
	Writes      []int   `json:"writes,omitempty"`
	Limit       int64   `json:"limit,omitempty"`
	Target      int     `json:"target,omitempty"`
	// DTypes has what each result must be converted to, or "" for one that is no tensor.
	DTypes []string `json:"dtypes,omitempty"`
	// Layouts is sent only where it may be needed, since it would double the plan's size.
	Layouts []*tensor.Layout `json:"layouts,omitempty" py:"list[TensorLayout | None]"`
	// Copies is "aliased" or "all" if some results must be copied to be the plan's own.
	Copies string `json:"copies,omitempty" py:"Literal['', 'aliased', 'all']"`
	// HandedOut has the positions of a kernel's results that must outlast the call.
	HandedOut []int `json:"handed_out,omitempty"`
	// Inner is decoded at its first run, since most never run.
	Inner *stepsMessage `json:"inner,omitempty" py:"Raw"`
}

func describeAll(plan *schedule.Plan, steps []schedule.Step) []stepMessage {
	return generic.Map(steps, func(step schedule.Step) stepMessage {
		message := describeStep(step)
		for position, slot := range step.Results {
			if step.Kind == ir.Kernel && plan.Slots[slot].IsHandedOut {
				message.HandedOut = append(message.HandedOut, position)
			}
		}
		return message
	})
}

func describeStep(step schedule.Step) stepMessage {
	node := step.Node
	message := stepMessage{
		Kind:        step.Kind,
		Instruction: node.Instruction,
		Operator:    node.Operator,
		Kernel:      node.Kernel,
		Settings:    node.Settings,
		Args:        step.Args,
		Results:     step.Results,
		Free:        step.Free,
		Spread:      node.Spread,
		Limit:       step.Limit(),
		Target:      step.Target,
	}
	switch step.Kind {
	case ir.Copy, ir.Dense:
		message.Layouts = generic.Map(node.Results, layoutOf)
	case ir.Convert:
		message.DTypes = generic.Map(node.Results, dtypeOf)
	case ir.Operator, ir.Kernel:
		message.DTypes = generic.Map(node.Results, dtypeOf)
		message.Writes = generic.Map(node.Writes, func(write ir.Write) int { return write.Position })
	}
	if step.Kind == ir.Operator {
		message.addWhatUncommonOperatorsNeed(node)
	}
	if step.Inner != nil {
		message.Inner = describeSteps(step.Inner)
		if slices.ContainsFunc(node.Results, func(result *ir.Value) bool { return !result.Tensor.IsContiguous() }) {
			message.Layouts = generic.Map(node.Results, layoutOf)
		}
	}
	return message
}

func (m *stepMessage) addWhatUncommonOperatorsNeed(node *ir.Node) {
	op := ops.Lookup(node.Operator)
	if op.IsCommon {
		return
	}
	// PyTorch may have only the out variant, whose results must be allocated.
	m.Layouts = generic.Map(node.Results, layoutOf)
	m.Copies = "aliased"
	if op.Foreign {
		m.Copies = "all"
	}
}

func layoutOf(value *ir.Value) *tensor.Layout {
	if value.Tensor == nil {
		return nil
	}
	return &value.Tensor.Layout
}

func dtypeOf(value *ir.Value) string {
	if value.Tensor == nil {
		return ""
	}
	return value.Tensor.DType.String()
}
