package passes

import (
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
)

// handOverOutputs spares the copy of an output that is all of a tensor which this call allocated.
// Each such tensor is handed over once, since two outputs must not share memory.
func handOverOutputs(graph *ir.Graph) {
	allocations := allocationsShown(graph)
	handedOver := map[*ir.Value]bool{}
	for position, output := range graph.Outputs {
		copying := graph.Body.Last().Args()[position].Maker(ir.Copy)
		if output.IsState || copying == nil {
			continue
		}
		allocation := allocations[copying.Args()[0].ID]
		if allocation != nil && !handedOver[allocation] {
			handedOver[allocation] = true
			copying.Kind = ir.Dense
		}
	}
}

// allocationsShown gives, by ID, the tensor of the body's own whose every element a value shows exactly once.
func allocationsShown(graph *ir.Graph) []*ir.Value {
	shown := make([]*ir.Value, graph.ValueCount())
	for node := range graph.Body.Nodes() {
		for _, result := range node.Results {
			switch {
			case node.Kind == ir.Operator, node.Kind == ir.Kernel, node.Kind == ir.Convert, node.Kind == ir.Copy:
				shown[result.ID] = result
			case node.Kind == ir.Reshape, node.Operator == ops.Permute:
				shown[result.ID] = shown[result.Viewed().ID]
			}
		}
	}
	return shown
}
