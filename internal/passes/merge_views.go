package passes

import (
	"slices"

	"executorch_go/internal/ir"
	"executorch_go/internal/ops"
)

// mergeViews makes a reshape of a reshape, or a permutation of a permutation, one view of the first one's source.
// A view that then changes nothing is replaced by that source.
func mergeViews(graph *ir.Graph) {
	for node := range graph.Walk() {
		var changesNothing bool
		switch {
		case node.Kind == ir.Reshape:
			changesNothing = mergeReshapes(node)
		case permutationOf(node) != nil:
			changesNothing = mergePermutations(graph, node)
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
	order := permutationOf(node)
	inner := node.Args()[0].Maker(ir.Alias)
	if first := permutationOf(inner); first != nil && len(first) == len(order) {
		for position, dim := range order {
			order[position] = first[dim]
		}
		node.SetArg(0, inner.Args()[0])
		node.SetArg(1, graph.Literal(order))
	}
	return slices.IsSorted(order)
}

// permutationOf returns a copy of a permutation's order, with no negative entry. It is nil for any other node.
func permutationOf(node *ir.Node) []int64 {
	if node == nil || node.Operator != ops.Permute || node.Spread || len(node.Args()) != 2 {
		return nil
	}
	literal, _ := node.Args()[1].Literal.([]int64)
	if literal == nil || len(literal) != len(node.Results[0].Tensor.Sizes) {
		return nil
	}
	order := make([]int64, 0, len(literal))
	for _, entry := range literal {
		dim, inRange := dimension(entry, len(literal))
		if !inRange || slices.Contains(order, int64(dim)) {
			return nil
		}
		order = append(order, int64(dim))
	}
	return order
}

// dimension reads a number that counts from the end if it is negative.
func dimension(number int64, rank int) (dim int, inRange bool) {
	if number < 0 {
		number += int64(rank)
	}
	return int(number), number >= 0 && number < int64(rank)
}
