package fuse

import (
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/kernels/chain"
	"executorch_go/internal/kernels/rows"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/system/generic"
)

// linked is a link that lacks only its places.
type linked struct {
	chain.Link
	operands []*ir.Value
}

func linkOf(node *ir.Node, largeBytes int64) (link linked, isLink bool) {
	if call, isKernel := node.Settings.(kernels.Call); isKernel {
		link.operands = node.Args()[:call.Operands]
		link.Attention, _ = call.Kernel.(*attention.Kernel)
		link.Rows, _ = call.Kernel.(*rows.Program)
		isLink = link.Kernel() != nil
	} else if len(node.Results) == 1 && isFloat(node.Results[0]) && node.Results[0].Tensor.IsContiguous() {
		link, isLink = rearrangementOf(node)
	}
	isOdd := func(value *ir.Value) bool {
		return value.Tensor == nil || value.IsDynamic() || value.Tensor.Count() == 0 || value.Tensor.Bytes() >= largeBytes
	}
	return link, isLink && !slices.ContainsFunc(link.operands, isOdd) && !slices.ContainsFunc(node.Results, isOdd)
}

// rearrangementOf accepts a node only if it is declared as its literal arguments say, which a damaged one is not.
func rearrangementOf(node *ir.Node) (link linked, isLink bool) {
	source, result := node.Arg(0), node.Results[0]
	if source.Tensor == nil || source.Tensor.DType != result.Tensor.DType {
		return link, false
	}
	link.operands = []*ir.Value{source}
	shape := source.Shape()
	switch {
	case match.Regroups(node):
		link.Reshapes = true
		return link, source.Tensor.Count() == result.Tensor.Count()
	case node.Operator == ops.Expand:
		link.Expands = true
		return link, broadcasts(shape, result.Shape())
	case match.Permutation(node) != nil:
		link.Order = match.Permutation(node)
		return link, slices.Equal(result.Shape(), generic.Map(link.Order, func(dim int64) ir.Size { return shape[dim] }))
	case node.Operator == ops.Slice:
		link.Slice = sliceIn(node, 1)
	case node.Operator == ops.SliceScatter && ir.SameShape(source, result) && isFloat(node.Arg(1)):
		link.Slice = sliceIn(node, 2)
		result = node.Arg(1)
		link.operands = append(link.operands, result)
	}
	if link.Slice == nil {
		return link, false
	}
	shape[link.Slice.Dim] = ir.Size{Fixed: int64(link.Slice.End - link.Slice.First)}
	return link, slices.Equal(shape, result.Shape()) && result.Tensor.DType == source.Tensor.DType
}

// sliceIn reads a slice of a node's first argument: a dimension, a start, an end and a step of 1.
// It is nil unless those are literals, and take some of a fixed size.
func sliceIn(node *ir.Node, position int) *chain.Slice {
	dim, isNamed := match.Dimension(node.Arg(position), node.Arg(0).Rank())
	start, end := node.Arg(position+1), node.Arg(position+2)
	if !isNamed || start.Origin != ir.Literal || end.Origin != ir.Literal || node.Arg(position+3).Literal != int64(1) {
		return nil
	}
	whole := node.Arg(0).Shape()[dim].Fixed
	within := func(given *ir.Value, usual int64) int {
		number, isInt := given.Literal.(int64)
		if !isInt {
			return int(usual)
		}
		if number < 0 {
			number += whole
		}
		return int(min(max(number, 0), whole))
	}
	slice := &chain.Slice{Dim: dim, First: within(start, 0), End: within(end, whole)}
	if slice.End <= slice.First {
		return nil
	}
	return slice
}
