package passes

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
)

// skipEmptyScatters reads a tensor itself, in place of a copy with no elements replaced. A rotary embedding that may
// leave out some features has such a gradient when it leaves out none.
func skipEmptyScatters(graph *ir.Graph) {
	if graph.HasWrites() {
		return
	}
	for node := range graph.Walk() {
		if node.Operator != ops.SliceScatter || len(node.Results) != 1 || node.Results[0].Escapes() {
			continue
		}
		whole, part, result := node.Arg(0), node.Arg(1), node.Results[0]
		isEmpty := slices.Contains(part.Shape(), ir.Size{})
		if isEmpty && ir.SameShape(whole, result) && whole.Tensor.DType == result.Tensor.DType {
			result.ReplaceWith(whole)
		}
	}
}
