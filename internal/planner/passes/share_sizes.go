package passes

import (
	"slices"

	"executorch_go/internal/planner/ir"
)

// shareSizes computes each size and list of sizes at the start, from the inputs. Equal ones can then be merged,
// no tensor is kept for its shape alone, and a node that reads one can be moved anywhere.
func shareSizes(graph *ir.Graph) {
	isAtStart := func(value *ir.Value) bool {
		return value.Origin == ir.Literal || value.Node != nil && value.Node.Instruction == ir.NoInstruction
	}
	for _, node := range slices.Collect(graph.Body.Nodes()) {
		if len(node.Results) != 1 {
			continue
		}
		result := node.Results[0]
		if size, isKnown := result.AsSize(); isKnown && graph.CanCompute(size) {
			result.ReplaceWith(graph.Number(size))
		}
		if node.Kind == ir.List && !slices.ContainsFunc(node.Args(), func(item *ir.Value) bool { return !isAtStart(item) }) {
			graph.PutAtStart(node)
		}
	}
}
