package memory

import (
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
)

// strides follows the strides that tensors have at their bounds, to tell which reshapes copy. It takes any other
// new tensor to be as declared, though PyTorch may give one the order of its operand.
type strides struct {
	byID   [][]int64
	copies map[*ir.Value]bool
}

func newStrides(graph *ir.Graph) *strides {
	s := &strides{byID: make([][]int64, graph.ValueCount()), copies: map[*ir.Value]bool{}}
	for node := range graph.Walk() {
		for _, result := range node.Results {
			if result.Tensor != nil && node.Arg(0).Tensor != nil && (node.IsView() || node.Kind == ir.Dense) {
				s.byID[result.ID] = s.ofView(node, result)
			}
		}
	}
	return s
}

// isView reports whether a tensor only shows the memory of its node's first argument.
func (s *strides) isView(value *ir.Value) bool {
	return value.Origin == ir.Result && (value.Node.IsView() || value.Node.Kind == ir.Dense) && !s.copies[value]
}

func (s *strides) of(value *ir.Value) []int64 {
	if known := s.byID[value.ID]; known != nil {
		return known
	}
	return value.Tensor.Strides()
}

// ofView returns nil if the result is as declared, or nothing better is known.
func (s *strides) ofView(node *ir.Node, result *ir.Value) []int64 {
	source := node.Arg(0)
	sizes, given := source.Tensor.Sizes, s.of(source)
	switch order := match.Permutation(node); {
	case node.Kind == ir.Dense:
		s.copies[result] = len(sizes) == result.Rank() && !sameSteps(sizes, given, result.Tensor.Strides())
		return nil
	case order != nil:
		permuted := make([]int64, len(order))
		for position, dim := range order {
			permuted[position] = given[dim]
		}
		return permuted
	case match.Regroups(node):
		regrouped := kernels.Regroup(sizes, given, result.Tensor.Sizes)
		s.copies[result] = regrouped == nil && result.Rank() > 0
		return regrouped
	case len(sizes) != result.Rank():
		return nil
	case node.Operator == ops.Expand:
		expanded := slices.Clone(given)
		for dim, size := range sizes {
			if size != result.Tensor.Sizes[dim] {
				expanded[dim] = 0
			}
		}
		return expanded
	default:
		return given
	}
}

func sameSteps(sizes, a, b []int64) bool {
	for dim, size := range sizes {
		if size > 1 && a[dim] != b[dim] {
			return false
		}
	}
	return true
}
