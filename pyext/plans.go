package pyext

import (
	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/schema"
	"executorch_go/plan"
	"executorch_go/program"
	"executorch_go/pyext/internal/handles"
	"executorch_go/tensor"
)

type wireSlot struct {
	wireValue
	// Value identifies state within its method, and Shared, an offset, between methods.
	Value     int    `json:"value,omitempty"`
	Shared    *int64 `json:"shared,omitempty"`
	Trainable bool   `json:"trainable,omitempty"`
	Written   bool   `json:"written,omitempty"`
}

type wireStep struct {
	plan.Step
	// DTypes has a name for each result that is a tensor.
	DTypes []string `json:"dtypes,omitempty"`
	// Layouts is sent only where it is needed, since it would double the plan's size.
	Layouts []*tensor.Layout `json:"layouts,omitempty"`
}

type lowerRequest struct {
	plan.Options
	// WithLayouts names the operators whose results must be allocated before they are called.
	WithLayouts map[string]bool `json:"with_layouts"`
}

// Lower plans a method, given by number, and locates its tensors in the program or a map.
func Lower(handle int64, method int, data int64, request string) (string, error) {
	return answerRequest(request, func(request lowerRequest) (any, error) {
		p := handles.Get[*program.Program](handle)
		lowered, err := plan.Lower(p.Methods[method], request.Options)
		if err != nil {
			return nil, fault.CodeOf(err).Errorf("%q: %w", p.File.Source.Name(), err)
		}
		slots := make([]wireSlot, len(lowered.Slots))
		for i, slot := range lowered.Slots {
			if slots[i], err = describeSlot(slot, handles.Get[*datamap.Map](data)); err != nil {
				return nil, err
			}
		}
		return map[string]any{
			"slots": slots, "inputs": append([]plan.Input{}, lowered.Inputs...), "outputs": append([]plan.Output{}, lowered.Outputs...),
			"setup": describeSteps(lowered.Setup, request), "steps": describeSteps(lowered.Steps, request), "static": lowered.Static,
		}, nil
	})
}

func describeSlot(slot plan.Slot, data *datamap.Map) (wireSlot, error) {
	wire := wireSlot{wireValue: wireLiteral(string(slot.Kind), slot.Literal), Trainable: slot.Trainable, Written: slot.Written}
	if wire.Name = slot.Weight; slot.Kind == plan.Temporary || slot.Kind == plan.Literal {
		return wire, nil
	}
	if wire.Layout, wire.Value = &slot.Tensor.Layout, slot.Value; slot.Shared {
		wire.Shared = &slot.Tensor.Address.Offset
	}
	if slot.Kind != plan.Empty && slot.Tensor.HasContents() {
		contents, err := slot.Tensor.Locate(data)
		if err != nil {
			return wire, err
		}
		wire.Range = toWire(contents)
	}
	return wire, nil
}

func describeSteps(steps []plan.Step, request lowerRequest) []wireStep {
	return schema.Collect(len(steps), func(i int) wireStep {
		wire := wireStep{Step: steps[i]}
		if wire.Kind == plan.Copy || wire.Kind == plan.Dense || request.WithLayouts[wire.Operator] {
			wire.Layouts = steps[i].Layouts
		}
		if wire.Kind == plan.Operator || wire.Kind == plan.Convert {
			wire.DTypes = make([]string, len(wire.Results))
			for result, layout := range steps[i].Layouts {
				if layout != nil {
					wire.DTypes[result] = layout.DType.String()
				}
			}
		}
		return wire
	})
}

// BuiltinOperators lists the operators that need no kernel.
func BuiltinOperators() (string, error) {
	return answer(func() (any, error) { return plan.Builtin(), nil })
}
