package passes

import (
	"slices"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

// quantized is a matrix whose elements are (level - zero) × scale.
type quantized struct {
	levels        *ir.Value
	scales, zeros spread
	packing       product.Packing
	// dtype is what the elements are worked out in.
	dtype         tensor.DType
	rows, columns int64
	// transposed means that the reader wants the transpose of what the other fields describe.
	transposed bool
}

func (m *quantized) turned() *quantized {
	if m == nil {
		return nil
	}
	twin := *m
	twin.transposed = !m.transposed
	return &twin
}

// spread is numbers that cover a matrix: one for each of some equal groups of columns, in each row or for all rows.
type spread struct {
	// value is nil for a single literal number.
	value        *ir.Value
	number       float64
	rows, groups int64
}

func (s spread) isSet() bool { return s.rows > 0 }

func (s spread) dtype() tensor.DType {
	switch {
	case s.value != nil:
		return s.value.Tensor.DType
	case s.number == float64(int64(s.number)):
		return tensor.Int64
	default:
		return tensor.Float32
	}
}

// A real dequantization has a dozen nodes.
const longestDequantization = 32

// findQuantized follows a value back to its levels, or to a constant that open knows. It is nil if it finds neither.
// The value is one matrix, or a batch that repeats one.
func findQuantized(value *ir.Value, open func(constant *ir.Value) *quantized) *quantized {
	if value.Rank() < 2 {
		return nil
	}
	sides := value.Shape()[value.Rank()-2:]
	if sides[0].Fixed < 1 || sides[1].Fixed < 1 {
		return nil
	}
	t := tracer{quantized: quantized{rows: sides[0].Fixed, columns: sides[1].Fixed}}
	for range longestDequantization {
		switch {
		case value == nil || value.Tensor == nil:
			return nil
		case value.Origin == ir.Constant && holdsLevels(value):
			return t.endAtLevels(value)
		case value.Origin == ir.Constant:
			return t.endAtPacked(value, open(value))
		case value.Origin != ir.Result:
			return nil
		}
		value = t.back(value)
	}
	return nil
}

func holdsLevels(value *ir.Value) bool {
	return value.Tensor != nil && (value.Tensor.DType == tensor.Int8 || value.Tensor.DType == tensor.Uint8)
}

// tracer has what is known so far, with the rows and the columns of the value that it has got to.
type tracer struct {
	quantized
	// isConverted means that the elements are converted once they are worked out. A second conversion could round
	// them in a way that the first does not undo, so there may be only one.
	isConverted bool
}

func (t *tracer) endsInMatrix(value *ir.Value) bool {
	return value.Rank() >= 2 && slices.Equal(value.Shape()[value.Rank()-2:], fixed(t.rows, t.columns))
}

func (t *tracer) isOneMatrix(value *ir.Value) bool {
	return value.Tensor != nil && !value.IsDynamic() && value.Tensor.Count() == t.rows*t.columns
}

// back returns what a value is made of, or nil if that is no step of a dequantization.
func (t *tracer) back(value *ir.Value) *ir.Value {
	node := value.Node
	source := node.Arg(0)
	keepsMatrix := t.endsInMatrix(value) && t.endsInMatrix(source)
	var fits bool
	switch {
	case node.Kind == ir.Copy, node.Kind == ir.Dense:
		fits = true
	case match.Regroups(node):
		fits = keepsMatrix || t.isOneMatrix(value)
	case node.Operator == ops.Expand:
		fits = keepsMatrix && !t.scales.isSet()
	case match.Transposed(value) != nil:
		fits = t.endsInMatrix(value) && t.turn()
	case node.Kind == ir.Convert:
		fits = source.Tensor != nil && t.convert(value.Tensor.DType, source.Tensor.DType)
	case t.isOneMatrix(value) && node.Kind == ir.Operator:
		return t.arithmetic(node)
	}
	if !fits {
		return nil
	}
	return source
}

func (t *tracer) turn() bool {
	for _, s := range []*spread{&t.scales, &t.zeros} {
		isVector := s.groups == 1 || s.rows == 1 && s.groups == t.columns
		if s.isSet() && !isVector {
			return false
		}
		s.rows, s.groups = s.groups, s.rows
	}
	t.rows, t.columns = t.columns, t.rows
	t.transposed = !t.transposed
	return true
}

// holdsDifferences is true of the dtypes in which subtracting a zero point from a level loses nothing.
func holdsDifferences(dtype tensor.DType) bool {
	return numbers.FitsFloat32(dtype) || dtype.IsIntegral() && dtype.Size() > 1
}

func (t *tracer) convert(to, from tensor.DType) bool {
	if t.scales.isSet() {
		// A difference from a zero point may have a fraction, which only float32 is sure to keep.
		return holdsDifferences(to) && (from.IsIntegral() || to == tensor.Float32)
	}
	if from.IsIntegral() {
		return t.scaleByOne(to)
	}
	return numbers.FitsFloat32(from) && t.noteConversion()
}

func (t *tracer) noteConversion() (isFirst bool) {
	isFirst = !t.isConverted
	t.isConverted = true
	return isFirst
}

// scaleByOne is for a graph that scales the product, and not the weight.
func (t *tracer) scaleByOne(dtype tensor.DType) bool {
	t.scales, t.dtype = spread{number: 1, rows: 1, groups: 1}, dtype
	return numbers.FitsFloat32(dtype)
}

func (t *tracer) arithmetic(node *ir.Node) *ir.Value {
	result, matrix, other := node.Results[0], node.Arg(0), node.Arg(1)
	var fits bool
	switch node.Operator {
	case ops.Mul, ops.MulScalar:
		if !t.isOneMatrix(matrix) || t.isOneMatrix(other) && repeatedBy(matrix) != nil {
			matrix, other = other, matrix
		}
		fits = t.setScales(t.spreadOver(result, other), result)
	case ops.Sub, ops.SubScalar:
		isScaled := t.scales.isSet() || t.scaleByOne(result.Tensor.DType)
		fits = isScaled && match.IsNumber(node.Arg(2), 1) && t.setZeros(t.spreadOver(result, asIntegers(other)), result.Tensor.DType)
	case ops.DequantizePerTensor, ops.DequantizePerTensorByTensors:
		fits = t.dequantize(node, func(given *ir.Value) spread { return t.spreadOver(result, given) })
	case ops.DequantizePerChannel:
		axis, isNamed := match.Dimension(node.Arg(3), result.Rank())
		fits = isNamed && t.dequantize(node, func(given *ir.Value) spread { return t.spreadAlong(result, axis, given) })
	}
	if !fits || !t.isOneMatrix(matrix) {
		return nil
	}
	return matrix
}

// dequantize reads an operator of quantized_decomposed, which computes in float32.
func (t *tracer) dequantize(node *ir.Node, spreadOf func(*ir.Value) spread) bool {
	if t.scales.isSet() || node.Results[0].Tensor.DType != tensor.Float32 && !t.noteConversion() {
		return false
	}
	t.scales, t.dtype = spreadOf(node.Arg(1)), tensor.Float32
	return t.scales.isSet() && (isNone(node.Arg(2)) || t.setZeros(spreadOf(node.Arg(2)), tensor.Float32))
}

func isNone(value *ir.Value) bool { return value.Origin == ir.Literal && value.Literal == nil }

func (t *tracer) setScales(scales spread, result *ir.Value) bool {
	if t.scales.isSet() || !scales.isSet() || !numbers.FitsFloat32(result.Tensor.DType) {
		return false
	}
	t.scales, t.dtype = scales, result.Tensor.DType
	if scales.dtype() == t.dtype {
		return true
	}
	// PyTorch multiplies by a number as a float32, and rounds the product.
	t.dtype = tensor.Float32
	return result.Tensor.DType == tensor.Float32 || t.noteConversion()
}

// setZeros takes the dtype that they are subtracted in.
func (t *tracer) setZeros(zeros spread, dtype tensor.DType) bool {
	if t.zeros.isSet() || !zeros.isSet() {
		return false
	}
	if zeros.value != nil || zeros.number != 0 {
		t.zeros = zeros
	}
	return dtype == t.dtype || zeros.dtype().IsIntegral() && holdsDifferences(dtype)
}

// asIntegers looks through the conversion of zero points, which would be kept for the backward pass.
func asIntegers(zeros *ir.Value) *ir.Value {
	if node := zeros.Maker(ir.Convert); node != nil && holdsLevels(node.Arg(0)) && holdsDifferences(zeros.Tensor.DType) {
		return node.Arg(0)
	}
	return zeros
}

// repeatedBy returns the expansion that a value regroups, as repeat_interleave leaves it, or nil.
func repeatedBy(value *ir.Value) *ir.Node {
	for range longestDequantization {
		if value.Origin != ir.Result || !match.Regroups(value.Node) && value.Node.Kind != ir.Copy && value.Node.Kind != ir.Dense {
			break
		}
		value = value.Node.Arg(0)
	}
	if node := value.Maker(ir.Alias); node != nil && node.Operator == ops.Expand {
		return node
	}
	return nil
}

// spreadOver reads an operand that is broadcast to a tensor with the matrix's elements. The result is not set if the
// operand may change, or covers the matrix in another way.
func (t *tracer) spreadOver(whole, operand *ir.Value) spread {
	if number, isKnown := match.NumberIn(operand); isKnown && operand.Tensor == nil {
		return spread{number: number, rows: 1, groups: 1}
	}
	if expansion := repeatedBy(operand); expansion != nil && t.isOneMatrix(operand) {
		whole, operand = expansion.Results[0], expansion.Arg(0)
	}
	if !isFixed(operand) || operand.Rank() > whole.Rank() {
		return spread{}
	}
	aligned := slices.Concat(slices.Repeat([]int64{1}, whole.Rank()-operand.Rank()), operand.Tensor.Sizes)
	return t.spreadWith(operand, aligned, whole.Tensor.Sizes)
}

// spreadAlong is spreadOver for a vector with a number for each index in one dimension.
func (t *tracer) spreadAlong(whole *ir.Value, axis int, operand *ir.Value) spread {
	if !isFixed(operand) {
		return spread{}
	}
	aligned := slices.Repeat([]int64{1}, whole.Rank())
	aligned[axis] = operand.Tensor.Count()
	return t.spreadWith(operand, aligned, whole.Tensor.Sizes)
}

// spreadWith needs the operand's sizes to be ones, then those of the whole, and then ones again.
func (t *tracer) spreadWith(operand *ir.Value, own, whole []int64) spread {
	count := operand.Tensor.Count()
	if count == 1 {
		return spread{value: operand, rows: 1, groups: 1}
	}
	first, end := slices.IndexFunc(own, func(size int64) bool { return size != 1 }), len(own)
	for own[end-1] == 1 {
		end--
	}
	group := tensor.Layout{Sizes: whole[end:]}.Count()
	covered := count * group
	if !slices.Equal(own[first:end], whole[first:end]) || group == 0 || t.columns%group != 0 || covered != t.columns && covered != t.rows*t.columns {
		return spread{}
	}
	return spread{value: operand, rows: covered / t.columns, groups: t.columns / group}
}

// isFixed is true of a tensor that can be read at any later time, and is the same then.
func isFixed(value *ir.Value) bool {
	isConstant := func(source *ir.Value) bool { return source.Origin == ir.Constant }
	return value.Tensor != nil && !value.IsDynamic() && !value.Unviewed().Escapes() && match.Rearranged(isConstant)(value)
}

func (t *tracer) endAtLevels(levels *ir.Value) *quantized {
	groups := max(t.scales.groups, t.zeros.groups)
	agrees := func(s spread) bool { return s.groups <= 1 || s.groups == groups }
	if !t.isOneMatrix(levels) || !t.scales.isSet() || !agrees(t.scales) || !agrees(t.zeros) {
		return nil
	}
	t.levels = levels
	t.packing = product.Packing{Bits: 8, Group: int(t.columns / groups)}
	return &t.quantized
}

func (t *tracer) endAtPacked(constant *ir.Value, stored *quantized) *quantized {
	if stored == nil || t.scales.isSet() || !t.endsInMatrix(constant) || !t.isOneMatrix(constant) {
		return nil
	}
	if t.transposed {
		return stored.turned()
	}
	return stored
}

// mixedFactor reads the weight of mixed_mm or mixed_linear. Its rows have one scale, or one for each group of columns.
func mixedFactor(node *ir.Node) *quantized {
	levels, scales, zeros := node.Arg(1), node.Arg(2), node.Arg(3)
	if !isFixed(levels) || !holdsLevels(levels) || levels.Rank() != 2 || levels.Tensor.Count() == 0 || !isFixed(scales) {
		return nil
	}
	m := &quantized{levels: levels, dtype: tensor.Float32, rows: levels.Tensor.Sizes[0], columns: levels.Tensor.Sizes[1]}
	groups := max(1, scales.Tensor.Count()/m.rows)
	group := (m.columns + groups - 1) / groups
	if scales.Tensor.Count() != m.rows*groups || (m.columns+group-1)/group != groups {
		return nil
	}
	m.scales = spread{value: scales, rows: m.rows, groups: groups}
	m.packing = product.Packing{Bits: 8, Group: int(group)}
	if isNone(zeros) {
		return m
	}
	if !isFixed(zeros) || zeros.Tensor.Count() != scales.Tensor.Count() {
		return nil
	}
	m.zeros = spread{value: zeros, rows: m.rows, groups: groups}
	return m
}
