package fuse

import (
	"slices"

	"executorch_go/internal/kernels/rows"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

const (
	// A row has to fit in cache, and its positions in a float32.
	maxWidth = 1 << 19
	// A product joins a program if its factor is thin, as LoRA's are, or else small.
	thinSide, thinElements, smallElements = 32, 1 << 19, 1 << 14
)

// rowOperation is how a node works on the rows of its operands, which are all dimensions but the last.
type rowOperation struct {
	operands []*ir.Value
	// over is a value with the node's rows.
	over *ir.Value
	// factor is read whole, for every row.
	factor *ir.Value
	// helper is a list or a transposition that only this node reads.
	helper *ir.Node
	// isCheap operations take a pass at most, and isView ones none. isTotal ones sum over all rows.
	isCheap, isView, isTotal bool
	emit                     func(c *compiler, in []rows.Value) []rows.Value
}

// widthOf is 0 for a value whose rows no program can hold.
func widthOf(value *ir.Value) int {
	last := lastSizes(value, 1)
	switch {
	case last == nil:
		return 1
	case last[0].Symbol != nil || last[0].Fixed > maxWidth:
		return 0
	default:
		return int(last[0].Fixed)
	}
}

// leadingSizes is the shape of a value's rows.
func leadingSizes(value *ir.Value) []ir.Size { return value.Shape()[:max(0, value.Rank()-1)] }

func isMadeOfRows(value *ir.Value) bool {
	return isFloat(value) && widthOf(value) > 0 && value.Rank() >= 2 && value.Tensor.IsContiguous()
}

// operationOf returns nil for a node that no program can do.
func operationOf(node *ir.Node) *rowOperation {
	if len(node.Results) == 0 || node.Inner != nil || slices.ContainsFunc(node.Results, func(r *ir.Value) bool { return !isMadeOfRows(r) }) {
		return nil
	}
	var op *rowOperation
	for _, find := range []func(*ir.Node) *rowOperation{onEachNumber, rearranging, alongRows, multiplying} {
		if op = find(node); op != nil {
			break
		}
	}
	if op == nil || len(node.Results) > 1 && node.Operator != ops.Split {
		return nil
	}
	if op.over == nil {
		op.over = node.Results[0]
	}
	for _, operand := range op.operands {
		_, isNumber := match.NumberIn(operand)
		isReadable := (isNumber || isFloat(operand)) && widthOf(operand) > 0
		if !isReadable || !match.Regroups(node) && !broadcasts(leadingSizes(operand), leadingSizes(op.over)) {
			return nil
		}
	}
	return op
}

func broadcasts(from, to []ir.Size) bool {
	return len(from) <= len(to) && slices.EqualFunc(from, to[len(to)-len(from):], func(a, b ir.Size) bool { return a == b || a == ir.One })
}

func single(operands []*ir.Value, emit func(c *compiler, in []rows.Value) rows.Value) *rowOperation {
	return &rowOperation{operands: operands, emit: func(c *compiler, in []rows.Value) []rows.Value { return []rows.Value{emit(c, in)} }}
}

var (
	binaryOperations = map[string]vector.Binary{
		ops.Add: vector.Add, "aten::add.Scalar_out": vector.Add,
		ops.Sub: vector.Subtract, "aten::sub.Scalar_out": vector.Subtract,
		ops.Mul: vector.Multiply, ops.MulScalar: vector.Multiply,
		ops.Div: vector.Divide, ops.DivScalar: vector.Divide,
	}
	functions = map[string]vector.Unary{"aten::exp.out": vector.Exp, "aten::sigmoid.out": vector.Sigmoid, ops.Tanh: vector.Tanh}
	powers    = map[string]float64{"aten::sqrt.out": 0.5, "aten::rsqrt.out": -0.5, "aten::reciprocal.out": -1}
)

func onEachNumber(node *ir.Node) *rowOperation {
	operands := []*ir.Value{node.Arg(0)}
	var emit func(c *compiler, in []rows.Value) rows.Value
	binary, isBinary := binaryOperations[node.Operator]
	function, isFunction := functions[node.Operator]
	power, isPower := powers[node.Operator]
	if node.Operator == "aten::pow.Tensor_Scalar_out" {
		power, isPower = match.NumberIn(node.Arg(1))
	}
	switch {
	case isBinary && (len(node.Args()) == 2 || match.IsNumber(node.Arg(2), 1)):
		operands = append(operands, node.Arg(1))
		emit = func(c *compiler, in []rows.Value) rows.Value { return c.Combine(binary, in[0], in[1]) }
	case isFunction:
		emit = func(c *compiler, in []rows.Value) rows.Value { return c.Apply(function, in[0]) }
	case isPower && slices.Contains([]float64{-2, -1, -0.5, 0.5, 1, 2, 3}, power):
		emit = func(c *compiler, in []rows.Value) rows.Value { return c.power(in[0], power) }
	case node.Operator == ops.Neg:
		emit = func(c *compiler, in []rows.Value) rows.Value { return c.Combine(vector.Multiply, in[0], c.Number(-1)) }
	case node.Kind == ir.Convert:
		emit = func(c *compiler, in []rows.Value) rows.Value { return c.converted(node.Arg(0), in[0]) }
	default:
		return nil
	}
	width := widthOf(node.Results[0])
	if slices.ContainsFunc(operands, func(operand *ir.Value) bool { return widthOf(operand) != width && widthOf(operand) != 1 }) {
		return nil
	}
	op := single(operands, func(c *compiler, in []rows.Value) rows.Value { return emit(c, in).Spread(width) })
	op.isCheap = true
	return op
}

// rearranging is for the nodes that only move numbers within a row, or regroup whole rows.
func rearranging(node *ir.Node) *rowOperation {
	source, width := node.Arg(0), widthOf(node.Results[0])
	var op *rowOperation
	switch first, length, isRange := rangeIn(node, 1); {
	case match.Regroups(node) && source.Rank() > 0 && widthOf(source) == width,
		node.Operator == ops.Expand && (widthOf(source) == width || widthOf(source) == 1):
		op = single(node.Args()[:1], func(_ *compiler, in []rows.Value) rows.Value { return in[0].Spread(width) })
	case node.Operator == ops.Slice && isRange && length == width:
		op = single(node.Args()[:1], func(_ *compiler, in []rows.Value) rows.Value { return in[0].Part(first, width) })
	case node.Operator == ops.Split && match.IsLast(node.Arg(2), source) && totalWidth(node.Results) == widthOf(source):
		op = &rowOperation{operands: node.Args()[:1], emit: func(_ *compiler, in []rows.Value) (parts []rows.Value) {
			for position, part := range node.Results {
				parts = append(parts, in[0].Part(totalWidth(node.Results[:position]), widthOf(part)))
			}
			return parts
		}}
	default:
		return joining(node)
	}
	op.isView = true
	return op
}

func totalWidth(values []*ir.Value) (total int) {
	for _, value := range values {
		total += widthOf(value)
	}
	return total
}

// rangeIn is sliceIn for the last dimension.
func rangeIn(node *ir.Node, position int) (first, length int, isRange bool) {
	slice := sliceIn(node, position)
	if slice == nil || slice.Dim != node.Arg(0).Rank()-1 {
		return 0, 0, false
	}
	return slice.First, slice.End - slice.First, true
}

func joining(node *ir.Node) *rowOperation {
	result := node.Results[0]
	parts := match.Items(node.Arg(0))
	isOdd := func(part *ir.Value) bool { return !slices.Equal(leadingSizes(part), leadingSizes(result)) }
	if node.Operator == ops.Cat && match.IsLast(node.Arg(1), result) && len(node.Arg(0).Uses()) == 1 &&
		totalWidth(parts) == widthOf(result) && !slices.ContainsFunc(parts, isOdd) {
		op := single(parts, func(c *compiler, in []rows.Value) rows.Value { return c.Join(in...) })
		op.helper = node.Arg(0).Node
		return op
	}
	first, length, isRange := rangeIn(node, 2)
	if node.Operator != ops.SliceScatter || !isRange || length != widthOf(node.Arg(1)) || isOdd(node.Arg(1)) || !ir.SameShape(node.Arg(0), result) {
		return nil
	}
	return single(node.Args()[:2], func(c *compiler, in []rows.Value) rows.Value {
		parts := []rows.Value{in[0].Part(0, first), in[1], in[0].Part(first+length, in[0].Width-first-length)}
		return c.Join(slices.DeleteFunc(parts, func(part rows.Value) bool { return part.Width == 0 })...)
	})
}

// alongRows is for the nodes that reduce or index the last dimension.
func alongRows(node *ir.Node) *rowOperation {
	source, result := node.Arg(0), node.Results[0]
	if !match.IsLast(node.Arg(1), source) || !slices.Equal(leadingSizes(source), leadingSizes(result)) {
		return nil
	}
	reduces, keepsWidth := widthOf(result) == 1, widthOf(result) == widthOf(source)
	positions := node.Arg(2)
	hasPositions := positions.Tensor != nil && positions.Tensor.DType == tensor.Int64 &&
		slices.Equal(positions.Shape(), append(leadingSizes(source), ir.One))
	number, hasNumber := match.NumberIn(node.Arg(3))

	var emit func(c *compiler, x rows.Value) rows.Value
	switch {
	case node.Operator == ops.Sum && reduces:
		emit = func(c *compiler, x rows.Value) rows.Value { return c.Reduce(rows.Sum, x) }
	case node.Operator == "aten::mean.out" && reduces:
		emit = func(c *compiler, x rows.Value) rows.Value {
			return c.Combine(vector.Divide, c.Reduce(rows.Sum, x), c.Number(float64(x.Width)))
		}
	case node.Operator == ops.Softmax && keepsWidth:
		emit = func(c *compiler, x rows.Value) rows.Value { return c.softmax(c.masked(source, x), false) }
	case node.Operator == ops.LogSoftmax && keepsWidth:
		emit = func(c *compiler, x rows.Value) rows.Value { return c.softmax(x, true) }
	case node.Operator == ops.Gather && hasPositions && reduces:
		emit = func(c *compiler, x rows.Value) rows.Value { return c.Pick(x, c.positions(positions, x.Width)) }
	case node.Operator == "aten::scatter.value_out" && hasPositions && hasNumber && keepsWidth:
		emit = func(c *compiler, x rows.Value) rows.Value {
			return c.Put(x, c.positions(positions, x.Width), c.Number(number))
		}
	default:
		return nil
	}
	return single(node.Args()[:1], func(c *compiler, in []rows.Value) rows.Value { return emit(c, in[0]) })
}

func isThin(depth, width int) bool {
	return depth > 0 && width > 0 && (depth*width <= smallElements || min(depth, width) <= thinSide && depth*width <= thinElements)
}

func multiplying(node *ir.Node) *rowOperation {
	left, right, result := node.Arg(0), node.Arg(1), node.Results[0]
	if node.Operator != ops.MM || left.Rank() != 2 || right.Rank() != 2 || !isFloat(right) || widthOf(right) != widthOf(result) {
		return nil
	}
	if turned := match.Transposed(left); turned != nil && len(left.Uses()) == 1 && !match.IsWeight(turned) {
		if !isThin(widthOf(turned), widthOf(right)) || turned.Shape()[0] != right.Shape()[0] || result.Shape()[0] != turned.Shape()[1] {
			return nil
		}
		emit := func(c *compiler, in []rows.Value) []rows.Value {
			c.totals = append(c.totals, total{of: result, left: in[0], right: in[1]})
			return nil
		}
		return &rowOperation{operands: []*ir.Value{turned, right}, over: right, helper: left.Node, isTotal: true, emit: emit}
	}
	if !isThin(widthOf(left), widthOf(right)) || left.Shape()[1] != right.Shape()[0] || left.Shape()[0] != result.Shape()[0] {
		return nil
	}
	op := single(node.Args()[:1], func(c *compiler, in []rows.Value) rows.Value {
		return c.Product(in[0], c.operand(right, rows.Tensor{Role: rows.Factor, Depth: widthOf(left), Width: widthOf(right)}))
	})
	op.factor = right
	return op
}
