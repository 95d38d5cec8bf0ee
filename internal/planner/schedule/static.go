package schedule

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

// isStatic reports whether every call does the same work, so that a recording of one is right for all.
func isStatic(graph *ir.Graph) bool {
	for node := range graph.Body.Nodes() {
		switch {
		case node.Kind == ir.If, node.Kind == ir.Loop, node.Kind == ir.Scalar:
			return false
		case slices.ContainsFunc(node.Args(), (*ir.Value).IsDynamic), slices.ContainsFunc(node.Results, (*ir.Value).IsDynamic):
			return false
		case node.Kind == ir.Operator && readsOnHost(node):
			return false
		}
	}
	return true
}

// readsOnHost is true of every foreign operator, since any of them may call item().
func readsOnHost(node *ir.Node) bool {
	op, args := ops.Lookup(node.Operator), node.Args()
	switch op.HostRead {
	case ops.OnMask:
		if len(args) < 2 {
			return false
		}
		indices := args[1].Maker(ir.List)
		return indices != nil && slices.ContainsFunc(indices.Args(), isMask)
	case ops.OnTensorValue:
		return len(args) > 0 && args[len(args)-1].Tensor != nil
	default:
		return op.HostRead == ops.Always || op.Foreign
	}
}

func isMask(index *ir.Value) bool {
	return index.Tensor != nil && (index.Tensor.DType == tensor.Bool || index.Tensor.DType == tensor.Uint8)
}
