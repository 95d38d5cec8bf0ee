package fuse

import (
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

// This file recognises attention's scores and their gradient, as PyTorch decomposes them.

// maxChain bounds each walk back through a chain of nodes. Real ones are under half as long.
const maxChain = 24

// matrices is a stack of them, whatever shape the dimensions before the last two have.
type matrices struct {
	source       *ir.Value
	isTransposed bool
}

func (m matrices) transposed() matrices {
	return matrices{source: m.source, isTransposed: !m.isTransposed}
}

// restacked returns the tensor that a value is, in another shape or layout with the same matrices. It is nil if none.
func restacked(value *ir.Value) *ir.Value {
	source := match.Regrouped(value)
	if value.Maker(ir.Copy) != nil || value.Maker(ir.Dense) != nil {
		source = value.Node.Arg(0)
	}
	if source == nil || source.Rank() < 2 || !slices.Equal(lastSizes(source, 2), lastSizes(value, 2)) {
		return nil
	}
	return source
}

func matricesOf(value *ir.Value) matrices {
	m := matrices{source: value}
	for range maxChain {
		if source := restacked(m.source); source != nil {
			m.source = source
		} else if source := match.Transposed(m.source); source != nil {
			m = matrices{source: source, isTransposed: !m.isTransposed}
		} else if source := narrowest(m.source); source != m.source && source.Tensor.DType == tensor.Float16 {
			// The backward pass widens what the forward pass read as it is.
			m.source = source
		} else {
			break
		}
	}
	return m
}

// bare looks through what changes only a stack's shape or precision.
func bare(value *ir.Value) *ir.Value {
	for range maxChain {
		if source := restacked(value); source != nil {
			value = source
		} else if value.Maker(ir.Convert) != nil && isFloat(value) && isFloat(value.Node.Arg(0)) {
			value = value.Node.Arg(0)
		} else {
			break
		}
	}
	return value
}

// precisionOf is the 16-bit dtype that a value has passed through since it was bare, or else float32.
func precisionOf(value *ir.Value) tensor.DType {
	for source := bare(value); value != source && value.Tensor.DType == tensor.Float32; {
		value = value.Node.Arg(0)
	}
	return value.Tensor.DType
}

// callOf returns the node if a bare value is the one result of an operator.
func callOf(value *ir.Value, operator string) *ir.Node {
	value = bare(value)
	if node := value.Maker(ir.Operator); node != nil && node.Operator == operator && len(node.Results) == 1 && isFloat(value) {
		return node
	}
	return nil
}

func is(wanted *ir.Value) match.Pattern {
	return func(value *ir.Value) bool { return bare(value) == wanted }
}

func isNumber(wanted float64) match.Pattern {
	return func(value *ir.Value) bool { return match.IsNumber(value, wanted) }
}

// through applies a pattern to the bare value.
func through(pattern match.Pattern) match.Pattern {
	return func(value *ir.Value) bool { return pattern(bare(value)) }
}

// scaled takes a value apart as another of the same shape, times a number.
func scaled(value *ir.Value) (source *ir.Value, factor float64) {
	node := value.Maker(ir.Operator)
	if node == nil || len(node.Args()) != 2 {
		return nil, 0
	}
	divides := node.Operator == ops.Div || node.Operator == ops.DivScalar
	if !divides && node.Operator != ops.Mul && node.Operator != ops.MulScalar {
		return nil, 0
	}
	for side, arg := range node.Args() {
		number, isKnown := match.NumberIn(node.Arg(1 - side))
		switch {
		case !isKnown || !ir.SameShape(arg, value):
		case !divides:
			return arg, number
		case side == 0:
			return arg, 1 / number
		}
	}
	return nil, 0
}

// unscaled takes every factor off a value.
func unscaled(value *ir.Value) (source *ir.Value, factor float64) {
	factor = 1
	for range maxChain {
		inner, number := scaled(bare(value))
		if inner == nil {
			break
		}
		value, factor = inner, factor*number
	}
	return bare(value), factor
}

// mask is one that is applied to scores of a shape.
type mask struct {
	attention.Mask
	value *ir.Value
	shape []ir.Size
}

// selection takes apart a value that is another, except where a condition puts a number.
func selection(value *ir.Value) (source *ir.Value, found mask) {
	node := callOf(value, ops.Where)
	if node == nil || node.Arg(0).Tensor == nil || node.Arg(0).Tensor.DType != tensor.Bool {
		return nil, mask{}
	}
	for side := range 2 {
		kept, fill := node.Arg(1+side), node.Arg(2-side)
		if number, isKnown := match.NumberIn(fill); isKnown && ir.SameShape(kept, node.Results[0]) {
			selects := attention.Mask{Selects: true, HidesIf: side == 1, Fill: kernels.Number(number)}
			return kept, mask{Mask: selects, value: node.Arg(0), shape: kept.Shape()}
		}
	}
	return nil, mask{}
}

// scores is what a softmax is taken of.
type scores struct {
	queries, keys matrices
	scale, cap    float64
	// tanh is nil if there is no cap.
	tanh  *ir.Value
	masks []mask
}

// biasForms are the ways to apply a bias, each with the position of the scores.
var biasForms = []struct {
	operator string
	scores   int
}{{operator: ops.Add, scores: 0}, {operator: ops.Add, scores: 1}, {operator: ops.Sub, scores: 0}}

// scoresOf returns nil unless the value is a scaled product, perhaps capped, under at most that many masks.
func scoresOf(value *ir.Value, masks int) *scores {
	under := func(source *ir.Value, applied mask) *scores {
		if masks == 0 || source == nil {
			return nil
		}
		found := scoresOf(source, masks-1)
		if found != nil {
			found.masks = append(found.masks, applied)
		}
		return found
	}
	for _, form := range biasForms {
		sum := callOf(value, form.operator)
		if sum == nil || !match.IsNumber(sum.Arg(2), 1) {
			continue
		}
		source, bias := sum.Arg(form.scores), sum.Arg(1-form.scores)
		if !ir.SameShape(source, sum.Results[0]) || !isFloat(bias) {
			continue
		}
		added := attention.Mask{Subtracts: form.operator == ops.Sub, RoundsTo: precisionOf(value)}
		applied := mask{Mask: added, value: narrowest(bias), shape: source.Shape()}
		if found := under(source, applied); found != nil {
			return found
		}
	}
	if found := under(selection(value)); found != nil {
		return found
	}

	var found scores
	value, found.scale = unscaled(value)
	if tanh := callOf(value, ops.Tanh); tanh != nil && found.scale != 0 {
		found.tanh, found.cap = value, found.scale
		value, found.scale = unscaled(tanh.Arg(0))
	}
	product := callOf(value, ops.BMM)
	if product == nil || product.Arg(0).Rank() != 3 || product.Arg(1).Rank() != 3 {
		return nil
	}
	found.queries = matricesOf(product.Arg(0))
	found.keys = matricesOf(product.Arg(1)).transposed()
	return &found
}

// narrowest looks through a conversion to float32, whose copy the kernel does not need.
func narrowest(value *ir.Value) *ir.Value {
	if value.Maker(ir.Convert) != nil && value.Tensor.DType == tensor.Float32 && isFloat(value.Node.Arg(0)) {
		return value.Node.Arg(0)
	}
	return value
}

// scoreGradient is the gradient of the product that scores start from.
type scoreGradient struct {
	// weights is the result of the softmax.
	weights        *ir.Value
	output, values matrices
	factor         float64
	// tanh and masks are what it has passed back through.
	tanh  *ir.Value
	masks []mask
}

// scoreGradientOf returns nil for any other value. All its steps multiply, so their order does not matter.
func scoreGradientOf(value *ir.Value) *scoreGradient {
	found := scoreGradient{factor: 1}
	var source, tanh *ir.Value
	square := match.Call(ops.Mul, through(match.Bind(&tanh, match.Any)), func(other *ir.Value) bool { return bare(other) == tanh })
	slope := through(match.Call(ops.Sub, isNumber(1), through(square), isNumber(1)))
	throughTanh := match.Commuting(ops.Mul, match.Bind(&source, match.Any), slope)

	for range attention.MaxMasks + 2 {
		var factor float64
		value, factor = unscaled(value)
		found.factor *= factor
		if kept, selected := selection(value); kept != nil && selected.Fill == 0 {
			found.masks = append(found.masks, selected)
			value = kept
		} else if found.tanh == nil && throughTanh(value) {
			found.tanh = tanh
			value = source
		}
	}
	if !found.takeSoftmax(bare(value)) {
		return nil
	}
	return &found
}

// takeSoftmax matches g·p - p·sum(g·p), where g is the output's gradient times the transposed values.
func (s *scoreGradient) takeSoftmax(value *ir.Value) bool {
	difference := callOf(value, ops.Sub)
	if difference == nil || !match.IsNumber(difference.Arg(2), 1) {
		return false
	}
	weighted := bare(difference.Arg(0))
	var product *ir.Value
	isCall := func(operator string) match.Pattern {
		return func(value *ir.Value) bool { return callOf(value, operator) != nil }
	}
	factors := match.Commuting(ops.Mul, through(match.Bind(&product, isCall(ops.BMM))), through(match.Bind(&s.weights, isCall(ops.Softmax))))
	if !factors(weighted) {
		return false
	}
	isSumOfRows := func(value *ir.Value) bool {
		sum := callOf(value, ops.Sum)
		return sum != nil && bare(sum.Arg(0)) == weighted && match.IsLast(sum.Arg(1), sum.Arg(0)) && sum.Arg(2).Literal == true
	}
	if !through(match.Commuting(ops.Mul, is(s.weights), isSumOfRows))(difference.Arg(1)) {
		return false
	}
	s.output = matricesOf(product.Node.Arg(0))
	s.values = matricesOf(product.Node.Arg(1)).transposed()
	return ir.SameShape(weighted, s.weights) && ir.SameShape(value, s.weights)
}

// follows reports whether the gradient has passed back through just what the scores have been through.
func (s *scoreGradient) follows(forward *scores) bool {
	selecting := slices.DeleteFunc(slices.Clone(forward.masks), func(m mask) bool { return !m.Selects })
	return s.tanh == forward.tanh && slices.EqualFunc(s.masks, selecting, func(a, b mask) bool {
		return a.value == b.value && a.HidesIf == b.HidesIf && slices.Equal(a.shape, b.shape)
	})
}
