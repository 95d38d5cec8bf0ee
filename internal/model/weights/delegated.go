package weights

import (
	"encoding/json"
	"slices"

	"executorch_go/internal/model/lora"
	"executorch_go/internal/planner/ops"
	"executorch_go/program"
)

// AlphaMethod is the constant method in which a shipped program states its lora_alpha. A delegate hides the scale.
const AlphaMethod = "get_lora_alpha"

const heldByDelegates = "its delegates hold their weights under no names, or it is another model's. " +
	"`executorch-go ship` makes a program that takes adapters"

// KeepsState reports whether a call may depend on earlier ones. Unlike lowering, it takes methods with delegates.
// It cannot see state that a backend keeps to itself, of which XNNPACK has none.
func KeepsState(method *program.Method) bool {
	if len(method.Inputs) == 0 {
		return slices.ContainsFunc(method.Operators, func(name string) bool { return len(ops.Lookup(name).Writes) > 0 })
	}
	// Only weights and buffers come before the inputs, and of those only what changes has a place in an arena.
	return slices.ContainsFunc(method.Values[:slices.Min(method.Inputs)], func(value program.Value) bool {
		return value.Tensor != nil && value.Tensor.Planned() && value.Tensor.Count() > 0
	})
}

// statedValue returns what a constant method does, or nil if a program has none of that name.
func statedValue(p *program.Program, name string) any {
	method, err := p.Method(name)
	if err != nil || len(method.Instructions) > 0 || len(method.Outputs) != 1 {
		return nil
	}
	return method.Values[method.Outputs[0]].Literal
}

func statedAlpha(p *program.Program) (alpha float64, isStated bool) {
	alpha, isStated = statedValue(p, AlphaMethod).(float64)
	return alpha, isStated
}

// statedBase is empty unless the program was shipped.
func statedBase(p *program.Program) (base Base) {
	text, _ := statedValue(p, BaseMethod).(string)
	_ = json.Unmarshal([]byte(text), &base)
	return base
}

// statedUsage gives each lora_B the scale that PEFT makes of the stated alpha.
func statedUsage(p *program.Program) lora.Usage {
	alpha, isStated := statedAlpha(p)
	if !isStated {
		return lora.Usage{}
	}
	const float32Rounding = 1.0 / (1 << 23)
	usage := lora.Usage{Updates: map[string]lora.Update{}}
	for _, t := range program.ExternalTensors(p.Methods...) {
		if factor, isFactor := lora.FactorOf(t.Name); isFactor && factor.Role == lora.B && len(t.Sizes) >= 2 {
			usage.Updates[t.Name] = lora.Update{Scale: alpha / float64(t.Sizes[1]), Rounding: float32Rounding, Stacked: 1}
		}
	}
	return usage
}
