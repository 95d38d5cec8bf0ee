package passes

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/system/generic"
	"executorch_go/tensor"
)

// These are the rules of relateSizes. Each may change the shape that it is given, and returns nil if its arguments
// make no sense.

// shapeOf returns what is known of the shape of one of a node's results.
func (r *relater) shapeOf(node *ir.Node, result int) []ir.Size {
	args := node.Args()
	switch node.Kind {
	case ir.Convert, ir.Copy, ir.Dense:
		return args[0].Shape()
	case ir.Reshape:
		return r.reshaped(args[0].Shape(), args[1])
	case ir.Operator, ir.Alias:
		return r.shapeByRule(node, result)
	default:
		return nil
	}
}

func (r *relater) shapeByRule(node *ir.Node, result int) []ir.Size {
	op, arg := ops.Lookup(node.Operator), node.Arg
	first := arg(0).Shape()
	switch op.Shape {
	case ops.Broadcast:
		return r.broadcast(node.Args())
	case ops.LikeFirst:
		return first
	case ops.LikeThird:
		return arg(2).Shape()
	case ops.LikeEach:
		return arg(result).Shape()
	case ops.Listed:
		return r.listed(arg(0))
	case ops.Counted:
		return r.counted(node.Args())
	case ops.Expanded:
		return r.expanded(first, arg(1))
	case ops.Permuted:
		return permuted(first, match.Permutation(node))
	case ops.Reduced:
		return reduced(first, arg(1), arg(2).Literal == true)
	case ops.Resized:
		return resized(first, arg(1), func(ir.Size) ir.Size { return unknown })
	case ops.Taken:
		return resized(first, arg(2), func(ir.Size) ir.Size { return r.number(arg(1)) })
	case ops.Sliced:
		return resized(first, arg(1), func(whole ir.Size) ir.Size { return r.sliced(whole, arg(2), arg(3), arg(4)) })
	case ops.Joined:
		return r.joined(match.Items(arg(0)), arg(1))
	case ops.Parted:
		parts := append(r.listed(arg(1)), unknown)
		return resized(first, arg(2), func(ir.Size) ir.Size { return parts[min(result, len(parts)-1)] })
	case ops.Padded:
		return r.padded(first, arg(1))
	case ops.Indexed:
		return r.indexed(first, match.Items(arg(1)))
	case ops.Squeezed:
		return squeezed(first, arg(1), node.Results[0].Rank())
	case ops.Normalized:
		return normalized(first, len(r.listed(arg(1))), result)
	case ops.Selected:
		return selected(first, arg(1))
	case ops.Unsqueezed:
		return unsqueezed(first, arg(1))
	case ops.Multiplied:
		return r.multiplied(arg(op.Product.Left).Shape(), arg(op.Product.Left+1).Shape(), op.Product.Transposed)
	case ops.Routed:
		return routed(arg(1).Shape(), arg(2).Shape(), arg(3).Literal == true, arg(4).Literal == true)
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
	case a == b || b == ir.One:
		return a
	case a == ir.One:
		return b
	case r.presumeEqual(b, a) || r.presumeEqual(a, b):
		return r.current(a)
	case a.Symbol == nil:
		return a
	case b.Symbol == nil:
		return b
	default:
		// Either of two symbols may turn out to be 1.
		return r.sizes.Opaque("broadcast", a, b, func(a, b int64) int64 { return max(a, b) })
	}
}

func (r *relater) counted(args []*ir.Value) []ir.Size {
	if len(args) == 1 {
		return []ir.Size{r.number(args[0])}
	}
	if len(args) == 3 && r.number(args[0]) == (ir.Size{}) && r.number(args[2]) == ir.One {
		return []ir.Size{r.number(args[1])}
	}
	return nil
}

func (r *relater) reshaped(source []ir.Size, list *ir.Value) []ir.Size {
	shape := r.listed(list)
	open := slices.Index(shape, unknown)
	if open < 0 || !isMinusOne(list, open) || slices.Contains(shape[open+1:], unknown) {
		return shape
	}
	others := r.sizes.Multiply(slices.Concat(shape[:open], shape[open+1:])...)
	if rest, isExact := r.sizes.Divide(r.sizes.Multiply(source...), others); isExact {
		shape[open] = rest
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
		} else if size != ir.One && size != shape[added+dim] && shape[added+dim] != unknown {
			r.presumeEqual(size, shape[added+dim])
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

func (r *relater) sliced(whole ir.Size, start, end, step *ir.Value) ir.Size {
	from, to := r.position(whole, start, ir.Size{}), r.position(whole, end, whole)
	if from == unknown || to == unknown || step.Literal != int64(1) {
		return unknown
	}
	if length := r.sizes.Subtract(to, from); r.isNatural(length) {
		return length
	}
	return unknown
}

// position is where a slice starts or ends, if that is known with no clamping left to do.
func (r *relater) position(whole ir.Size, given *ir.Value, usual ir.Size) ir.Size {
	if given.Origin == ir.Literal && given.Literal == nil {
		return usual
	}
	at, isKnown := given.AsSize()
	switch {
	case !isKnown:
		return unknown
	case at.Symbol == nil && (at.Fixed == ir.NoBound || r.isBounded(whole) && at.Fixed >= whole.Bound()):
		return whole
	case at.Symbol != nil && r.sizes.Add(whole, at) == (ir.Size{}):
		return ir.Size{}
	case at.Symbol == nil && at.Fixed < 0:
		at = r.sizes.Add(whole, at)
	}
	isInside := whole.Symbol == nil && r.isBounded(at) && at.Bound() <= whole.Fixed || r.isNatural(r.sizes.Subtract(whole, at))
	if isInside && r.isNatural(at) {
		return at
	}
	return unknown
}

// isBounded reports whether a size's bound is sure to hold. Only those of inputs are checked in a call.
func (r *relater) isBounded(size ir.Size) bool { return r.graph.CanCompute(size) }

func (r *relater) joined(parts []*ir.Value, along *ir.Value) []ir.Size {
	// cat passes over an empty vector, whatever the other shapes.
	isOdd := func(part *ir.Value) bool { return part.Rank() != parts[0].Rank() }
	if len(parts) == 0 || slices.ContainsFunc(parts, isOdd) {
		return nil
	}
	dim, _ := match.Dimension(along, parts[0].Rank())
	return resized(parts[0].Shape(), along, func(ir.Size) (sum ir.Size) {
		for _, part := range parts {
			sum = r.sizes.Add(sum, part.Shape()[dim])
		}
		return sum
	})
}

func (r *relater) padded(source []ir.Size, list *ir.Value) []ir.Size {
	pads, isLiteral := list.Literal.([]int64)
	if !isLiteral || len(pads)%2 != 0 || len(pads) > 2*len(source) {
		return nil
	}
	for position, pad := range pads {
		dim := len(source) - 1 - position/2
		source[dim] = r.sizes.Add(source[dim], ir.Size{Fixed: pad})
	}
	return source
}

func (r *relater) indexed(source []ir.Size, indices []*ir.Value) []ir.Size {
	isOdd := func(index *ir.Value) bool { return index.Tensor == nil || index.Tensor.DType != tensor.Int64 }
	if len(indices) == 0 || len(indices) > len(source) || slices.ContainsFunc(indices, isOdd) {
		return nil
	}
	return slices.Concat(r.broadcast(indices), source[len(indices):])
}

func routed(choices, weights []ir.Size, transposed, sums bool) []ir.Size {
	if len(choices) != 2 || len(weights) != 3 {
		return nil
	}
	if sums {
		choices = choices[:1]
	}
	if transposed {
		return append(choices, weights[1])
	}
	return append(choices, weights[2])
}

func permuted(source []ir.Size, order []int64) []ir.Size {
	if len(order) != len(source) {
		return nil
	}
	return generic.Map(order, func(dim int64) ir.Size { return source[dim] })
}

func reduced(source []ir.Size, dims *ir.Value, keep bool) (shape []ir.Size) {
	isReduced := match.Dimensions(dims, len(source))
	for dim := range isReduced {
		if !isReduced[dim] {
			shape = append(shape, source[dim])
		} else if keep {
			shape = append(shape, ir.One)
		}
	}
	return shape
}

// squeezed knows which dimensions are lost only if the rank shows that all are.
func squeezed(source []ir.Size, dims *ir.Value, rank int) []ir.Size {
	if shape := reduced(source, dims, false); len(shape) == rank {
		return shape
	}
	return nil
}

func normalized(source []ir.Size, count, result int) []ir.Size {
	if result == 0 || count > len(source) {
		return source
	}
	return slices.Concat(source[:len(source)-count], slices.Repeat([]ir.Size{ir.One}, count))
}

func resized(source []ir.Size, along *ir.Value, length func(whole ir.Size) ir.Size) []ir.Size {
	dim, found := match.Dimension(along, len(source))
	if !found {
		return nil
	}
	source[dim] = length(source[dim])
	return source
}

func selected(source []ir.Size, along *ir.Value) []ir.Size {
	dim, found := match.Dimension(along, len(source))
	if !found {
		return nil
	}
	return slices.Delete(source, dim, dim+1)
}

func unsqueezed(source []ir.Size, at *ir.Value) []ir.Size {
	dim, found := match.Dimension(at, len(source)+1)
	if !found {
		return nil
	}
	return slices.Insert(source, dim, ir.One)
}

func (r *relater) multiplied(left, right []ir.Size, transposed bool) []ir.Size {
	if len(left) == 0 || len(right) < 2 {
		return nil
	}
	depth, columns := right[len(right)-2], right[len(right)-1]
	if transposed {
		depth, columns = columns, depth
	}
	if last := left[len(left)-1]; last != depth {
		r.presumeEqual(last, depth)
	}
	left[len(left)-1] = columns
	return left
}
