package passes

import (
	"slices"

	"executorch_go/internal/ir"
	"executorch_go/internal/ops"
)

// relateSizes works out which dynamic sizes are the same. A file gives only their bounds, so each starts as a symbol
// of its own, and stays one unless a rule says what it is. A rule need hold only if its operator succeeds.
func relateSizes(graph *ir.Graph) {
	r := relater{numbers: map[*ir.Value]ir.Size{}, formulas: map[formula]ir.Size{}}
	for node := range graph.Walk() {
		for _, write := range node.Writes {
			setShape(write.Updated, node.Args()[write.Position].Shape())
		}
		switch {
		case len(node.Results) == 0:
		case node.Kind == ir.Scalar:
			r.relateNumber(node)
		case node.Results[0].IsDynamic():
			setShape(node.Results[0], r.shapeOf(node))
		}
	}
}

// unknown marks a size that no rule gives. As a size in a list, -1 is one that the operator works out.
var unknown = ir.Size{Fixed: -1}

var one = ir.Size{Fixed: 1}

func setShape(value *ir.Value, shape []ir.Size) {
	if !value.IsDynamic() || len(shape) != len(value.Tensor.Sizes) {
		return
	}
	for dim, size := range shape {
		if size != unknown {
			value.SetSize(dim, size)
		}
	}
}

type relater struct {
	// numbers holds the scalars that are sizes.
	numbers map[*ir.Value]ir.Size
	// formulas gives the same symbol to the same calculation.
	formulas map[formula]ir.Size
}

type formula struct {
	operation   string
	left, right ir.Size
}

func (r *relater) calculate(operation string, left, right ir.Size) ir.Size {
	if left == unknown || right == unknown {
		return unknown
	}
	key := formula{operation: operation, left: left, right: right}
	if _, known := r.formulas[key]; !known {
		r.formulas[key] = ir.Size{Symbol: &ir.Symbol{Bound: ir.NoBound}}
	}
	return r.formulas[key]
}

func (r *relater) relateNumber(node *ir.Node) {
	args := node.Args()
	if len(args) != 2 {
		return
	}
	switch ops.Lookup(node.Operator).Shape {
	case ops.SizeOf:
		shape := args[0].Shape()
		if dim, found := dimensionIn(args[1], len(shape)); found {
			r.numbers[node.Results[0]] = shape[dim]
		}
	case ops.Arithmetic:
		r.numbers[node.Results[0]] = r.calculate(node.Operator, r.number(args[0]), r.number(args[1]))
	}
}

// number is a scalar as a size.
func (r *relater) number(value *ir.Value) ir.Size {
	if literal, isInt := value.Literal.(int64); isInt && literal >= 0 {
		return ir.Size{Fixed: literal}
	}
	if size, isSize := r.numbers[value]; isSize {
		return size
	}
	return unknown
}

// listed is a list of numbers as sizes.
func (r *relater) listed(list *ir.Value) []ir.Size {
	var sizes []ir.Size
	if node := list.Maker(ir.List); node != nil {
		for _, item := range node.Args() {
			sizes = append(sizes, r.number(item))
		}
	}
	literal, _ := list.Literal.([]int64)
	for _, size := range literal {
		sizes = append(sizes, ir.Size{Fixed: max(size, unknown.Fixed)})
	}
	return sizes
}

// shapeOf returns what is known of the shape of a node's first result, or nil.
func (r *relater) shapeOf(node *ir.Node) []ir.Size {
	args := node.Args()
	switch node.Kind {
	case ir.Convert, ir.Copy, ir.Dense:
		return args[0].Shape()
	case ir.Reshape:
		return r.reshaped(args[0].Shape(), args[1])
	case ir.Operator, ir.Alias:
		return r.shapeByRule(ops.Lookup(node.Operator), args)
	default:
		return nil
	}
}

func (r *relater) shapeByRule(op ops.Op, args []*ir.Value) []ir.Size {
	// A damaged file may give too few arguments.
	arg := func(position int) *ir.Value {
		if position < len(args) {
			return args[position]
		}
		return &ir.Value{}
	}
	first := arg(0).Shape()
	switch op.Shape {
	case ops.Broadcast:
		return r.broadcast(args)
	case ops.LikeFirst:
		return first
	case ops.LikeThird:
		return arg(2).Shape()
	case ops.Listed:
		return r.listed(arg(0))
	case ops.Counted:
		return r.counted(args)
	case ops.Expanded:
		return r.expanded(first, arg(1))
	case ops.Permuted:
		return permuted(first, arg(1))
	case ops.Reduced:
		return reduced(first, arg(1), arg(2).Literal == true)
	case ops.Resized:
		return resized(arg(0), arg(1))
	case ops.Selected:
		return selected(first, arg(1))
	case ops.Unsqueezed:
		return unsqueezed(first, arg(1))
	case ops.Multiplied:
		return multiplied(arg(op.Product.Left).Shape(), arg(op.Product.Left+1).Shape(), op.Product.Transposed)
	case ops.LookedUp:
		return slices.Concat(arg(1).Shape(), first[min(1, len(first)):])
	default:
		return nil
	}
}

func (r *relater) broadcast(args []*ir.Value) []ir.Size {
	var shape []ir.Size
	for _, arg := range args {
		other := arg.Shape()
		if len(other) > len(shape) {
			shape, other = other, shape
		}
		aligned := shape[len(shape)-len(other):]
		for dim, size := range other {
			aligned[dim] = r.broadcastPair(aligned[dim], size)
		}
	}
	return shape
}

func (r *relater) broadcastPair(a, b ir.Size) ir.Size {
	switch {
	case a == b || b == one:
		return a
	case a == one:
		return b
	case a.Symbol == nil:
		return a
	case b.Symbol == nil:
		return b
	default:
		// Either of two symbols may turn out to be 1.
		return r.calculate("broadcast", a, b)
	}
}

func (r *relater) counted(args []*ir.Value) []ir.Size {
	if len(args) == 1 {
		return []ir.Size{r.number(args[0])}
	}
	if len(args) == 3 && r.number(args[0]) == (ir.Size{}) && r.number(args[2]) == one {
		return []ir.Size{r.number(args[1])}
	}
	return nil
}

func (r *relater) reshaped(source []ir.Size, list *ir.Value) []ir.Size {
	shape := r.listed(list)
	open := slices.Index(shape, unknown)
	if open >= 0 && isMinusOne(list, open) {
		shape[open] = remainingSize(source, slices.Delete(slices.Clone(shape), open, open+1))
	}
	return shape
}

func (r *relater) expanded(source []ir.Size, list *ir.Value) []ir.Size {
	shape := r.listed(list)
	added := len(shape) - len(source)
	if added < 0 {
		return nil
	}
	for dim, size := range source {
		if isMinusOne(list, added+dim) {
			shape[added+dim] = size
		}
	}
	return shape
}

func isMinusOne(list *ir.Value, position int) bool {
	if node := list.Maker(ir.List); node != nil {
		return node.Args()[position].Literal == int64(-1)
	}
	literal, _ := list.Literal.([]int64)
	return literal[position] == -1
}
