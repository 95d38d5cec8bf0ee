package passes

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
)

// A constant is a weight, and never copied into an invariant, unless it is a vector this short.
const maxTableLength = 1024

// invariants finds the values that are the same in every call, and can be kept without copying a weight.
// A pass that needs them works them out as it walks, so they are never stale.
type invariants struct {
	byID []invariance
}

type invariance struct {
	isInvariant bool
	// showsWeight is true of a weight, a view of one, and a list with one in it.
	showsWeight bool
	// isRowMajor is true of a constant that is stored so, and of its reshapes. Reshaping one copies nothing.
	isRowMajor bool
}

func newInvariants(graph *ir.Graph) invariants {
	return invariants{byID: make([]invariance, graph.ValueCount())}
}

func (f invariants) of(value *ir.Value) invariance {
	switch value.Origin {
	case ir.Literal, ir.Empty:
		return invariance{isInvariant: true}
	case ir.Constant:
		return invariance{
			isInvariant: !value.Kept.Varies,
			showsWeight: len(value.Tensor.Sizes) > 1 || value.Tensor.Count() > maxTableLength,
			isRowMajor:  value.Tensor.IsContiguous(),
		}
	default:
		return f.byID[value.ID]
	}
}

// visit must be given the nodes in order. It reports whether a node's results are invariant.
func (f invariants) visit(node *ir.Node) bool {
	readsWeight := false
	for _, arg := range node.Args() {
		known := f.of(arg)
		if !known.isInvariant {
			return false
		}
		readsWeight = readsWeight || known.showsWeight
	}
	if len(node.Results) == 0 || len(node.Writes) > 0 || slices.ContainsFunc(node.Results, (*ir.Value).Escapes) {
		return false
	}

	var result invariance
	switch node.Kind {
	case ir.Alias, ir.List:
		result = invariance{isInvariant: true, showsWeight: readsWeight}
	case ir.Reshape:
		isRowMajor := f.of(node.Args()[0]).isRowMajor
		result = invariance{isInvariant: isRowMajor || !readsWeight, showsWeight: readsWeight, isRowMajor: isRowMajor}
	case ir.Convert, ir.Copy, ir.Dense:
		result.isInvariant = !readsWeight
	case ir.Operator:
		result.isInvariant = !readsWeight && ops.Lookup(node.Operator).Repeatable
	}
	for _, value := range node.Results {
		f.byID[value.ID] = result
	}
	return result.isInvariant
}
