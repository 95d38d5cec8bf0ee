package plan

import (
	"slices"
	"strings"

	"executorch_go/program"
	"executorch_go/tensor"
)

// varies reports whether a step may do other work in another call, so that a recording of it would be wrong.
func (g *graph) varies(step Step) bool {
	dynamic := func(slot int) bool {
		t := g.Slots[slot].Tensor
		return t != nil && t.Dynamic
	}
	if slices.ContainsFunc(step.Args, dynamic) || slices.ContainsFunc(step.Results, dynamic) {
		return true
	}
	if step.Kind == Operator {
		return readsOnHost(g.method, g.method.Instructions[step.Instruction])
	}
	return step.Kind == Jump || step.Kind == Scalar
}

// readsOnHost is true of every operator from outside ATen, since any of them may call item().
func readsOnHost(method *program.Method, instruction program.Instruction) bool {
	base := baseName(instruction.Operator)
	isMask := func(index int) bool {
		if index == program.NoValue || method.Values[index].Tensor == nil {
			return false
		}
		dtype := method.Values[index].Tensor.DType
		return dtype == tensor.Bool || dtype == tensor.Uint8
	}
	switch {
	case maskReaders[base] && len(instruction.Args) > 1:
		return slices.ContainsFunc(method.Values[instruction.Args[1]].Items, isMask)
	case fillReaders[base]:
		return strings.Contains(instruction.Operator, "Tensor")
	default:
		return hostReaders[base] || !isATen(base)
	}
}
