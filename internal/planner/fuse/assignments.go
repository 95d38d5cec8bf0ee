package fuse

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
)

// skipAssignments reads a tensor itself, in place of another that has been given all its values. An update in place,
// such as Falcon's `scores /= n`, leaves such copies between the steps of the backward pass.
func skipAssignments(graph *ir.Graph) {
	for node := range graph.Body.Nodes() {
		if node.Operator != "aten::copy.out" || len(node.Results) != 1 || node.Results[0].Escapes() {
			continue
		}
		target, source, result := node.Arg(0), node.Arg(1), node.Results[0]
		keepsType := isFloat(source) && isFloat(result) && source.Tensor.DType == result.Tensor.DType
		if keepsType && hasShape(target, source.Shape()) && isComputed(source) {
			result.ReplaceWith(source)
		}
	}
}

// isComputed rules out a view whose elements overlap, which the readers of a copy do not expect.
func isComputed(value *ir.Value) bool {
	for value.Maker(ir.Reshape) != nil || value.Maker(ir.Convert) != nil {
		value = value.Node.Arg(0)
	}
	return value.Maker(ir.Operator) != nil
}

// hasShape also reads the sizes that an empty tensor was made with.
func hasShape(value *ir.Value, shape []ir.Size) bool {
	if slices.Equal(value.Shape(), shape) {
		return true
	}
	empty := value.Maker(ir.Operator)
	if empty == nil || empty.Operator != "aten::new_empty_strided.out" || empty.Arg(1).Maker(ir.List) == nil {
		return false
	}
	return slices.EqualFunc(match.Items(empty.Arg(1)), shape, func(number *ir.Value, wanted ir.Size) bool {
		size, isKnown := number.AsSize()
		return isKnown && size == wanted
	})
}
