package passes

import (
	"executorch_go/internal/planner/ir"
	"executorch_go/tensor"
)

// mergeConversions drops the widening of a 16-bit tensor that is narrowed again at once, which changes no number.
func mergeConversions(graph *ir.Graph) {
	if graph.HasWrites() {
		return
	}
	for node := range graph.Walk() {
		if node.Kind != ir.Convert || node.Results[0].Escapes() {
			continue
		}
		wide := node.Arg(0)
		if wide.Maker(ir.Convert) == nil || wide.Tensor.DType != tensor.Float32 {
			continue
		}
		narrow, dtype := wide.Node.Arg(0), node.Results[0].Tensor.DType
		if narrow.Tensor != nil && narrow.Tensor.DType == dtype && (dtype == tensor.BFloat16 || dtype == tensor.Float16) {
			node.Results[0].ReplaceWith(narrow)
		}
	}
}
