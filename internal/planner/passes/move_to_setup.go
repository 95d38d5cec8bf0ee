package passes

import (
	"slices"

	"executorch_go/internal/planner/ir"
)

// maxSetupBytes bounds what the setup may compute, since its results stay in memory between calls.
const maxSetupBytes = 32 << 20

// moveToSetup computes invariants, such as masks and rotary tables, once.
// Those in a branch or a loop stay, since they might fail where that is never entered.
func moveToSetup(graph *ir.Graph) {
	found := newInvariants(graph)
	budget := int64(maxSetupBytes)
	isInBody := func(value *ir.Value) bool { return value.Node != nil && value.Node.Region() != graph.Setup }
	for node := range graph.Body.Nodes() {
		if !found.visit(node) || slices.ContainsFunc(node.Args(), isInBody) {
			continue
		}
		if cost := bytesAllocatedBy(node, found); cost <= budget {
			budget -= cost
			graph.Setup.Append(node)
		}
	}
}

func bytesAllocatedBy(node *ir.Node, found invariants) int64 {
	if node.Kind == ir.Alias || node.Kind == ir.Reshape && found.of(node.Args()[0]).isRowMajor {
		return 0
	}
	var total int64
	for _, result := range node.Results {
		if result.Tensor != nil {
			total += min(result.Tensor.Bytes(), maxSetupBytes+1)
		}
	}
	return total
}
