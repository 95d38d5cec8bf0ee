package passes

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
)

// Each round may find that more sizes of inputs are equal. Real graphs need two.
const maxRounds = 4

// relateSizes works out which dynamic sizes are the same. A file gives only their bounds, so each starts as a symbol
// of its own, and stays one unless a rule says what it is. A rule need hold only if its operator succeeds.
//
// The exporter knew more: that sizes which meet in a broadcast are equal, and that none is 0. If the runner checks
// presumptions, that is presumed of the inputs.
func relateSizes(graph *ir.Graph, runner Runner) {
	r := relater{graph: graph, sizes: graph.Sizes, mayPresume: runner.ChecksPresumptions}
	for position, input := range graph.Inputs {
		if input == nil || !input.IsDynamic() {
			continue
		}
		for dim, size := range input.Shape() {
			size.Symbol.Place = &ir.Place{Input: position, Dim: dim}
			if size.Bound() == 1 {
				r.presumeEqual(size, ir.One)
			}
		}
	}
	for range maxRounds {
		r.foundMore = false
		for node := range graph.Walk() {
			r.relate(node)
		}
		if !r.foundMore {
			return
		}
	}
}

// unknown marks a size that no rule gives. As a size in a list, -1 is one that the operator works out.
var unknown = ir.Size{Fixed: -1}

func setShape(value *ir.Value, shape []ir.Size) {
	if !value.IsDynamic() || len(shape) != value.Rank() {
		return
	}
	for dim, size := range shape {
		if size != unknown {
			value.SetSize(dim, size)
		}
	}
}

type relater struct {
	graph      *ir.Graph
	sizes      *ir.Algebra
	mayPresume bool
	foundMore  bool
}

func (r *relater) relate(node *ir.Node) {
	for _, write := range node.Writes {
		setShape(write.Updated, node.Args()[write.Position].Shape())
	}
	for position, result := range node.Results {
		if node.Kind == ir.Scalar {
			r.relateNumber(node)
		} else if result.IsDynamic() {
			setShape(result, r.shapeOf(node, position))
			guessTheRest(result)
		}
	}
}

// presumeEqual makes a size of an input another size, if their bounds allow that.
func (r *relater) presumeEqual(size, other ir.Size) (isPresumed bool) {
	isOfInput := func(size ir.Size) bool { return size.Symbol != nil && size.Symbol.Place != nil }
	if !r.mayPresume || !isOfInput(size) || size.Bound() != other.Bound() || other.Symbol != nil && !isOfInput(other) {
		return false
	}
	// Either may have been replaced earlier in this round.
	size, other = r.current(size), r.current(other)
	if size.Symbol == nil {
		size, other = other, size
	}
	if size == other {
		return true
	}
	for _, input := range r.graph.Inputs {
		if input == nil {
			continue
		}
		for dim, own := range input.Shape() {
			if own == size {
				input.SetSize(dim, other)
			}
		}
	}
	r.graph.Presumes = true
	r.foundMore = true
	return true
}

func (r *relater) current(size ir.Size) ir.Size {
	if size.Symbol == nil {
		return size
	}
	return r.graph.Inputs[size.Symbol.Place.Input].Shape()[size.Symbol.Place.Dim]
}

// isNatural may presume that no input is empty.
func (r *relater) isNatural(size ir.Size) bool {
	if size.IsNatural() {
		return true
	}
	isPresumed := r.mayPresume && size.Least() >= 0
	r.graph.Presumes = r.graph.Presumes || isPresumed
	return isPresumed
}

// guessTheRest lets a size that no rule gives follow an argument's: one with its bound, or else the one in its place.
func guessTheRest(result *ir.Value) {
	for dim, size := range result.Shape() {
		if size.Symbol == nil || !size.Symbol.IsUnexplained() || len(result.Node.Args()) == 0 {
			continue
		}
		first := result.Node.Args()[0].Shape()
		like := slices.IndexFunc(first, func(other ir.Size) bool { return other.Bound() == size.Bound() })
		if dim < len(first) && (like < 0 || first[dim].Bound() == size.Bound()) {
			like = dim
		}
		if like < 0 || slices.Contains(first, size) || first[like].Bound() == 0 || size.Bound() == ir.NoBound {
			continue
		}
		model := first[like]
		ratio := float64(size.Bound()) / float64(model.Bound())
		size.Symbol.Guess = func(measure ir.Measure) int64 { return max(1, int64(ratio*float64(measure(model)))) }
	}
}

func (r *relater) relateNumber(node *ir.Node) {
	args, result := node.Args(), node.Results[0]
	if len(args) != 2 {
		return
	}
	rule := ops.Lookup(node.Operator).Shape
	if rule == ops.SizeOf {
		shape := args[0].Shape()
		if dim, found := match.Dimension(args[1], len(shape)); found {
			result.SetAsSize(shape[dim])
		}
		return
	}
	left, knowsLeft := args[0].AsSize()
	right, knowsRight := args[1].AsSize()
	switch {
	case !knowsLeft || !knowsRight:
	case node.Operator == ops.AddNumbers:
		r.setIfExact(result, r.sizes.Add(left, right))
	case node.Operator == ops.SubtractNumbers:
		r.setIfExact(result, r.sizes.Subtract(left, right))
	case node.Operator == ops.MultiplyNumbers:
		r.setIfExact(result, r.sizes.Multiply(left, right))
	case rule == ops.Quotient && left.IsNatural() && right.IsNatural() && right != (ir.Size{}):
		quotient, isExact := r.sizes.Divide(left, right)
		if !isExact {
			quotient = r.sizes.Opaque("//", left, right, func(a, b int64) int64 { return a / max(b, 1) })
		}
		result.SetAsSize(quotient)
	}
}

// setIfExact leaves out a formula that became an atom, since atoms are taken never to be negative.
func (r *relater) setIfExact(number *ir.Value, size ir.Size) {
	if size.Symbol == nil || size.Symbol.Guess == nil {
		number.SetAsSize(size)
	}
}

// number is a scalar as the length of a dimension.
func (r *relater) number(value *ir.Value) ir.Size {
	if size, isKnown := value.AsSize(); isKnown && r.isNatural(size) {
		return size
	}
	return unknown
}

// listed is a list of numbers as lengths.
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
