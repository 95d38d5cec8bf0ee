package passes

import (
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
)

// trainArgument is where dropout is told whether to drop anything.
const trainArgument = 2

// SkipDropout turns dropout off. It changes results, so For does not list it.
//
// A backward pass has dropout's scale as a number of its own, which this cannot find. So it suits a forward pass, and
// our exports, which apply dropout to a tensor of ones, and multiply by the result in both passes.
func SkipDropout(graph *ir.Graph) {
	for node := range graph.Walk() {
		if node.Operator == ops.Dropout && len(node.Args()) > trainArgument {
			node.SetArg(trainArgument, graph.Literal(false))
			if len(node.Results) > 0 && !node.Results[0].Escapes() {
				node.Results[0].ReplaceWith(node.Arg(0))
			}
		}
	}
}
