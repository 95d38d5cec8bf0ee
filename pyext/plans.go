package pyext

import (
	"executorch_go/datamap"
	"executorch_go/internal/ir"
	"executorch_go/internal/lists"
	"executorch_go/internal/lower"
	"executorch_go/internal/ops"
	"executorch_go/internal/schedule"
	"executorch_go/internal/weights"
	"executorch_go/program"
	"executorch_go/pyext/internal/handles"
	"executorch_go/tensor"
)

// variant tells the plans of one method apart.
type variant struct {
	UserOutputsOnly bool `json:"user_outputs_only"`
	WithoutDropout  bool `json:"without_dropout"`
}

type planRequest struct {
	Method int `json:"method"`
	variant
	// Varying names the constants that a model's members stand in for.
	Varying []string      `json:"varying"`
	Runner  runnerOptions `json:"runner"`
}

// runnerOptions is what planning must know of PyTorch and the device.
type runnerOptions struct {
	// Writes has the written arguments of the operators that are not common, by their schemas.
	Writes  map[string][]int `json:"writes"`
	Kernels bool             `json:"kernels"`
	Plain   bool             `json:"plain"`
}

func (r planRequest) plan(p *program.Program) (*schedule.Plan, error) {
	options := lower.Options{UserOutputsOnly: r.UserOutputsOnly, Writes: r.Runner.Writes, Varying: map[string]bool{}}
	for _, name := range r.Varying {
		options.Varying[name] = true
	}
	plan, err := schedule.Method(p.Methods[r.Method], schedule.Options{
		Options:        options,
		Kernels:        r.Runner.Kernels,
		Plain:          r.Runner.Plain,
		WithoutDropout: r.WithoutDropout,
	})
	if err != nil {
		return nil, weights.InFile(p, err)
	}
	return plan, nil
}

// Plan plans a method, and locates its tensors in the program or a map.
func Plan(handle, data int64, request string) (string, error) {
	return answerRequest(request, func(request planRequest) (*planMessage, error) {
		p := handles.Get[*program.Program](handle)
		plan, err := request.plan(p)
		if err != nil {
			return nil, err
		}
		return describePlan(request, p, plan, handles.Get[*datamap.Map](data))
	})
}

// PrintPlan returns a method's steps as text. It needs no data.
func PrintPlan(handle int64, request string) (string, error) {
	return answerRequest(request, func(request planRequest) (string, error) {
		plan, err := request.plan(handles.Get[*program.Program](handle))
		if err != nil {
			return "", err
		}
		return plan.Print(), nil
	})
}

type planMessage struct {
	Method string `json:"method"`
	variant
	SlotCount   int            `json:"slot_count"`
	Literals    []literalSlot  `json:"literals,omitempty"`
	Constants   []constantSlot `json:"constants,omitempty"`
	Variables   []variableSlot `json:"variables,omitempty"`
	WeightNames map[int]string `json:"weight_names"`
	Inputs      []inputSlot    `json:"inputs,omitempty"`
	Outputs     []outputSlot   `json:"outputs,omitempty"`
	Setup       []stepMessage  `json:"setup"`
	Steps       []stepMessage  `json:"steps"`
	Static      bool           `json:"static"`
}

type literalSlot struct {
	literalMessage
	Slot int `json:"slot"`
}

type constantSlot struct {
	Slot   int           `json:"slot"`
	Name   string        `json:"name"`
	Layout tensor.Layout `json:"layout"`
	// Start is absent for an empty tensor, and for state that starts as zeros.
	Start *rangeMessage `json:"start"`
}

// variableSlot is filled anew for each call: with a parameter, a buffer, or one of those in place of a constant.
type variableSlot struct {
	constantSlot
	Key     weights.Key `json:"key"`
	Role    string      `json:"role"`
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
		Method:      method.Name,
		variant:     request.variant,
		SlotCount:   len(plan.Slots),
		WeightNames: map[int]string{},
		Setup:       lists.Map(plan.Setup, describeStep),
		Steps:       lists.Map(plan.Steps, describeStep),
		Static:      plan.Static,
	}
	for number, slot := range plan.Slots {
		if slot.Weight != "" {
			message.WeightNames[number] = slot.Weight
		}
		if slot.IsTemporary() {
			continue
		}
		if err := message.addSlot(number, slot.Value, method, data); err != nil {
			return nil, err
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
	return message, nil
}

func (m *planMessage) addSlot(number int, value *ir.Value, method *program.Method, data *datamap.Map) error {
	if value.Origin == ir.Literal {
		m.Literals = append(m.Literals, literalSlot{literalMessage: describeLiteral(value.Literal), Slot: number})
		return nil
	}
	start, err := weights.StartOf(value, data)
	if err != nil {
		return err
	}
	kept := value.Kept
	slot := constantSlot{Slot: number, Name: kept.Name, Layout: value.Tensor.Layout, Start: describeRange(start)}
	variable := variableSlot{constantSlot: slot, Shared: kept.Shared, Written: kept.Written}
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
	variable.Key = weights.KeyOf(method, value)
	m.Variables = append(m.Variables, variable)
	return nil
}

type stepMessage struct {
	Kind        ir.Kind `json:"kind"`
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
	Layouts []*tensor.Layout `json:"layouts,omitempty"`
	// Copies is "aliased" or "all" if some results must be copied to be the plan's own.
	Copies string `json:"copies,omitempty"`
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
		message.Layouts = lists.Map(node.Results, layoutOf)
	case ir.Convert:
		message.DTypes = lists.Map(node.Results, dtypeOf)
	case ir.Operator, ir.Kernel:
		message.DTypes = lists.Map(node.Results, dtypeOf)
		message.Writes = lists.Map(node.Writes, func(write ir.Write) int { return write.Position })
	}
	if step.Kind == ir.Operator {
		message.addWhatUncommonOperatorsNeed(node)
	}
	return message
}

func (m *stepMessage) addWhatUncommonOperatorsNeed(node *ir.Node) {
	op := ops.Lookup(node.Operator)
	if op.IsCommon {
		return
	}
	// PyTorch may have only the out variant, whose results must be allocated.
	m.Layouts = lists.Map(node.Results, layoutOf)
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
