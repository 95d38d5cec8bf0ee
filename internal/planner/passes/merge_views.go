package passes

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
)

// mergeViews makes a reshape of a reshape, or a permutation of a permutation, one view of the first one's source.
// A view that then changes nothing is replaced by its source.
func mergeViews(graph *ir.Graph) {
	for node := range graph.Walk() {
		var changesNothing bool
		switch {
		case node.Kind == ir.Reshape:
			changesNothing = mergeReshapes(node)
		case match.Permutation(node) != nil:
			changesNothing = mergePermutations(graph, node)
		case node.Kind == ir.Alias && len(node.Results) == 1 && (node.Operator == ops.Expand || node.Operator == ops.Slice):
			changesNothing = ir.SameShape(node.Arg(0), node.Results[0])
		}
		if changesNothing {
			node.Results[0].ReplaceWith(node.Args()[0])
			node.Remove()
		}
	}
}

func mergeReshapes(node *ir.Node) (changesNothing bool) {
	if inner := node.Args()[0].Maker(ir.Reshape); inner != nil {
		node.SetArg(0, inner.Args()[0])
	}
	return ir.SameShape(node.Args()[0], node.Results[0])
}

func mergePermutations(graph *ir.Graph, node *ir.Node) (changesNothing bool) {
	order := match.Permutation(node)
	inner := node.Args()[0].Maker(ir.Alias)
	if first := match.Permutation(inner); first != nil && len(first) == len(order) {
		for position, dim := range order {
			order[position] = first[dim]
		}
		node.SetArg(0, inner.Args()[0])
		node.SetArg(1, graph.Literal(order))
	}
	return slices.IsSorted(order)
}
