package passes

import (
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
)

// fillByShape makes a tensor that is filled like another from sizes alone, so that it no longer depends on that other.
// The backward pass starts with ones like the loss, and need not wait for it.
func fillByShape(graph *ir.Graph) {
	for node := range graph.Body.Nodes() {
		if node.Operator != ops.FullLike || len(node.Results) != 1 || node.Arg(1).Origin != ir.Literal {
			continue
		}
		result := node.Results[0]
		if result.Tensor != nil && ir.SameShape(result, node.Arg(0)) && graph.CanCompute(result.Shape()...) {
			node.Operator = ops.Full
			node.SetArgs([]*ir.Value{graph.Numbers(result.Shape()), node.Arg(1)})
		}
	}
}
