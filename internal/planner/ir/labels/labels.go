// Package labels says which dimensions an operator treats independently.
package labels

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
)

// Label names dimensions of a node's tensors that go together, as a letter does in einsum: if all are cut alike,
// the node computes that part of its result. If the result lacks the label, it computes a part of a sum.
type Label int

// Fixed dimensions cannot be cut.
const Fixed Label = 0

// Labels has one for each dimension of a node's tensors.
type Labels struct {
	Operands  []*ir.Value
	OfOperand [][]Label
	// OfResult serves every result.
	OfResult []Label
	// Shifted is the label of a dimension that a slice takes a part of, or puts a part into.
	Shifted Label
}

// Of returns nil for a node that cannot be cut.
func Of(node *ir.Node, sizes *ir.Algebra) *Labels {
	isOdd := func(result *ir.Value) bool { return result.Tensor == nil || !ir.SameShape(result, node.Results[0]) }
	if len(node.Results) == 0 || len(node.Regions) > 0 || node.Inner != nil || slices.ContainsFunc(node.Results, isOdd) {
		return nil
	}
	l := labeller{node: node, shape: node.Results[0].Shape()}
	l.OfResult = counted(l.shape)
	op := node.Op()
	isKnown := true
	switch {
	case match.Regroups(node):
		l.regroup(sizes)
	case node.Kind == ir.Convert, node.Kind == ir.Copy, node.Kind == ir.Dense, node.Operator == ops.Expand, node.Operator == ops.FullLike,
		op.IsCommon && op.Shape == ops.Broadcast:
		l.alignAll(Fixed)
	case node.Operator == ops.Full:
	case match.Permutation(node) != nil:
		l.permute()
	case op.IsCommon && op.Shape == ops.Multiplied && op.Product.Packed:
		l.multiplyByPacked()
	case op.IsCommon && op.Shape == ops.Multiplied:
		isKnown = l.multiply(op.Product)
	case op.IsCommon && op.Shape == ops.Reduced:
		isKnown = l.reduce()
	default:
		isKnown = l.alongOneDimension()
	}
	if !isKnown {
		return nil
	}
	return &l.Labels
}

type labeller struct {
	Labels
	node  *ir.Node
	shape []ir.Size
}

// counted gives each dimension a label of its own, unless it is 1.
func counted(shape []ir.Size) []Label {
	own := make([]Label, len(shape))
	for dim, size := range shape {
		if size != ir.One {
			own[dim] = Label(dim + 1)
		}
	}
	return own
}

func (l *labeller) add(operand *ir.Value, own []Label) {
	l.Operands = append(l.Operands, operand)
	l.OfOperand = append(l.OfOperand, own)
}

func (l *labeller) forbid(forbidden Label) {
	for _, own := range append([][]Label{l.OfResult}, l.OfOperand...) {
		for dim := range own {
			if own[dim] == forbidden {
				own[dim] = Fixed
			}
		}
	}
}

// align labels an operand that is broadcast to the result's shape, but may differ from it under one label.
func (l *labeller) align(operand *ir.Value, differing Label) {
	shape := operand.Shape()
	own := make([]Label, len(shape))
	l.add(operand, own)
	for dim, size := range shape {
		theirs := len(l.shape) - len(shape) + dim
		switch {
		case theirs < 0:
		case size == l.shape[theirs] || l.OfResult[theirs] == differing:
			own[dim] = l.OfResult[theirs]
		case size != ir.One:
			l.forbid(l.OfResult[theirs])
		}
	}
}

func (l *labeller) alignAll(differing Label) {
	for _, arg := range l.node.Args() {
		for _, operand := range append(slices.Clone(match.Items(arg)), arg) {
			if operand.Tensor != nil {
				l.align(operand, differing)
			}
		}
	}
}

// regroup matches the dimensions that have the same sizes after them. One of such a pair may be merged with those
// before it.
func (l *labeller) regroup(sizes *ir.Algebra) {
	source := l.node.Arg(0).Shape()
	own := make([]Label, len(source))
	l.add(l.node.Arg(0), own)
	for theirs, given := range l.OfResult {
		after := sizes.Multiply(l.shape[theirs+1:]...)
		l.OfResult[theirs] = Fixed
		for dim, size := range source {
			if size != ir.One && given != Fixed && sizes.Multiply(source[dim+1:]...) == after {
				own[dim], l.OfResult[theirs] = given, given
			}
		}
	}
}

func (l *labeller) permute() {
	own := make([]Label, len(l.shape))
	for theirs, dim := range match.Permutation(l.node) {
		own[dim] = l.OfResult[theirs]
	}
	l.add(l.node.Arg(0), own)
}

func (l *labeller) multiply(product *ops.Product) bool {
	left, right := l.node.Arg(product.Left), l.node.Arg(product.Left+1)
	rank := len(l.shape)
	if rank < 2 || left.Rank() != rank || right.Rank() != rank {
		return false
	}
	depth := Label(rank + 1)
	if left.Shape()[rank-1] != right.Shape()[rank-2] && !product.Transposed {
		depth = Fixed
	}
	ofLeft, ofRight := slices.Clone(l.OfResult), slices.Clone(l.OfResult)
	ofLeft[rank-1], ofRight[rank-2] = depth, depth
	if product.Transposed {
		slices.Reverse(ofRight)
	}
	for position, arg := range l.node.Args() {
		switch {
		case position == product.Left:
			l.add(arg, ofLeft)
		case position == product.Left+1:
			l.add(arg, ofRight)
		case arg.Tensor != nil:
			l.align(arg, Fixed)
		}
	}
	if len(l.Operands) > 2 {
		// Each tile would add the bias.
		l.forbid(depth)
	}
	return true
}

func (l *labeller) multiplyByPacked() {
	l.OfResult[len(l.shape)-1] = Fixed
	l.add(l.node.Arg(0), slices.Clone(l.OfResult))
	for _, part := range l.node.Args()[1:] {
		if part.Tensor != nil {
			l.add(part, make([]Label, part.Rank()))
		}
	}
}

func (l *labeller) reduce() bool {
	source := l.node.Arg(0)
	own := counted(source.Shape())
	isReduced := match.Dimensions(l.node.Arg(1), source.Rank())
	if isReduced == nil && l.node.Operator == ops.Sum && len(l.shape) == 0 {
		isReduced = slices.Repeat([]bool{true}, source.Rank())
	}
	l.OfResult = nil
	for dim := range isReduced {
		switch {
		case !isReduced[dim]:
			l.OfResult = append(l.OfResult, own[dim])
		case len(l.shape) == source.Rank():
			l.OfResult = append(l.OfResult, Fixed)
		}
		if isReduced[dim] && l.node.Operator != ops.Sum {
			own[dim] = Fixed
		}
	}
	l.add(source, own)
	return isReduced != nil && len(l.OfResult) == len(l.shape)
}

// dimensionArguments says, for the operators that work along one dimension, which argument names it.
var dimensionArguments = map[string]int{
	ops.Softmax: 1, ops.LogSoftmax: 1, "aten::cumsum.out": 1, ops.Cat: 1, ops.Slice: 1, ops.SliceScatter: 2,
	ops.Gather: 1, "aten::scatter.value_out": 1, "aten::scatter.src_out": 1, "aten::scatter_add.out": 1,
}

func (l *labeller) alongOneDimension() bool {
	position, isKnown := dimensionArguments[l.node.Operator]
	dim, isNamed := match.Dimension(l.node.Arg(position), len(l.shape))
	if !isKnown || !isNamed {
		return false
	}
	along := Label(dim + 1)
	l.OfResult[dim] = along
	l.alignAll(along)
	for _, operand := range l.Operands {
		if operand.Rank() != len(l.shape) {
			return false
		}
		// These operators do not broadcast.
		for other, size := range operand.Shape() {
			if other != dim && size != l.shape[other] {
				l.forbid(Label(other + 1))
			}
		}
	}
	if l.node.Operator == ops.Slice || l.node.Operator == ops.SliceScatter {
		l.Shifted = along
	} else {
		l.forbid(along)
	}
	return true
}
