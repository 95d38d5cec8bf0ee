package fuse

import (
	"slices"

	"executorch_go/internal/kernels/rows"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/system/generic"
	"executorch_go/tensor"
)

// compiler turns a group into a program.
type compiler struct {
	*rows.Builder
	graph  *ir.Graph
	group  *group
	cursor ir.Cursor

	values   map[*ir.Value]rows.Value
	operands []*ir.Value
	numbers  map[operandKey]int
	// isInside has the group's nodes, and the views that it reads through.
	isInside map[*ir.Node]bool
	totals   []total
}

type operandKey struct {
	value    *ir.Value
	declared rows.Tensor
}

// total is a result that sums the outer products of two values over all rows.
type total struct {
	of          *ir.Value
	left, right rows.Value
}

// compile replaces a group's nodes, which are in order, by a kernel.
func compile(graph *ir.Graph, g *group) {
	last := g.nodes[len(g.nodes)-1]
	c := compiler{
		Builder:  rows.NewBuilder(),
		graph:    graph,
		group:    g,
		cursor:   graph.Before(last),
		values:   map[*ir.Value]rows.Value{},
		numbers:  map[operandKey]int{},
		isInside: map[*ir.Node]bool{},
	}
	for _, node := range g.nodes {
		c.isInside[node] = true
	}
	needed := readOutside(g.nodes, c.isInside)
	for _, node := range g.nodes {
		if !c.emit(node) {
			return
		}
	}
	stored, resultOf := c.store(needed)
	program := c.Finish()
	if !program.HasRows() || len(stored) == 0 {
		return
	}

	var results []Result
	for _, value := range stored {
		results = append(results, Result{DType: value.Tensor.DType, Shape: value.Shape()})
	}
	kernel := AddKernel(graph, last, rows.Name, program, c.operands, results)
	for position, value := range stored {
		if order := orderReadIn(value); order != nil {
			kernel.Results[position].Tensor.DimOrder = order
		}
	}
	c.fillInner(kernel.Inner, stored)
	for _, value := range needed {
		value.ReplaceWith(c.cursor.Reshape(kernel.Results[resultOf[value]], value.Shape()))
	}
	for _, node := range g.nodes {
		node.Remove()
	}
}

// orderReadIn is the order of a value's dimensions if its one reader permutes its rows. Laid out so, they can then be
// regrouped with no copy. It is nil otherwise.
func orderReadIn(value *ir.Value) []int {
	if len(value.Uses()) != 1 {
		return nil
	}
	order := ints(match.Permutation(value.Uses()[0].Node))
	if last := value.Rank() - 1; len(order) == 0 || order[last] != last {
		return nil
	}
	return order
}

// emit reports whether the node can still be fused, now that earlier groups have been.
func (c *compiler) emit(node *ir.Node) bool {
	if node.Kind == ir.List || match.Permutation(node) != nil {
		return true
	}
	op := operationOf(node)
	// A product with a converted weight seems a sum over rows once a kernel makes that weight.
	if op == nil || op.isTotal && !c.isInside[op.helper] {
		return false
	}
	var in []rows.Value
	for _, operand := range op.operands {
		in = append(in, c.valueOf(operand, op.over))
	}
	for position, value := range op.emit(c, in) {
		c.values[node.Results[position]] = value
	}
	return true
}

// valueOf gives an operand for each of the rows of another value.
func (c *compiler) valueOf(operand, over *ir.Value) rows.Value {
	if value, isMade := c.values[operand]; isMade {
		return value
	}
	width := widthOf(operand)
	if number, isKnown := match.NumberIn(operand); isKnown {
		return c.Number(number).Spread(width)
	}
	// The kernel would decline a row that repeats one number, as the gradient of a mean does.
	if source := operand.Viewed(); source != nil && operand.Node.Operator == ops.Expand && isFloat(source) && widthOf(source) == 1 && width > 1 {
		c.isInside[operand.Node] = true
		return c.valueOf(source, over).Spread(width)
	}
	declared := rows.Tensor{Role: rows.EachRow, Width: width}
	switch rowCount(c.graph, operand) {
	case c.group.rows:
		// Reading through a reshape spares a step, and perhaps a copy.
		for source := match.Regrouped(operand); source != nil && source.Rank() > 0 && widthOf(source) == width; source = match.Regrouped(operand) {
			c.isInside[operand.Node] = true
			operand = source
		}
		if operand.IsDynamic() && isScattered(operand) {
			operand = c.cursor.Add(ir.Dense, "", operand.Tensor.DType, operand.Shape(), operand)
		}
	case ir.One:
		declared.Role = rows.OneRow
	default:
		operand = c.cursor.Expand(operand, append(leadingSizes(over), ir.Size{Fixed: int64(width)}))
	}
	return c.Load(c.operand(operand, declared), operand.Tensor.DType)
}

// isScattered reports whether the elements of each row lie apart, as in a convolution's result that is transposed.
// The kernel would decline many such rows. Elementwise operators keep the layout of their first operand.
func isScattered(value *ir.Value) bool {
	for value.Maker(ir.Convert) != nil || value.Maker(ir.Operator) != nil && value.Node.Op().Shape == ops.Broadcast {
		value = value.Node.Arg(0)
	}
	order := match.Permutation(value.Node)
	return len(order) > 0 && int(order[len(order)-1]) != len(order)-1
}

func (c *compiler) operand(value *ir.Value, declared rows.Tensor) int {
	key := operandKey{value: value, declared: declared}
	if _, isAdded := c.numbers[key]; !isAdded {
		c.numbers[key] = c.AddTensor(declared)
		c.operands = append(c.operands, value)
	}
	return c.numbers[key]
}

func (c *compiler) positions(value *ir.Value, width int) int {
	return c.operand(value, rows.Tensor{Role: rows.Positions, Width: 1, Depth: width})
}

// converted keeps every digit, as all else here does, unless the graph narrows a tensor only to widen it again.
func (c *compiler) converted(source *ir.Value, value rows.Value) rows.Value {
	if made := wholeOf(source); made.Maker(ir.Convert) != nil && c.isInside[made.Node] {
		return c.Round(value, source.Tensor.DType)
	}
	return value
}

// masked rounds scores to which a mask may have been added. That rounding decides the weights of a row that the mask
// hides whole.
func (c *compiler) masked(scores *ir.Value, value rows.Value) rows.Value {
	if callOf(scores, ops.Add) == nil && callOf(scores, ops.Sub) == nil {
		return value
	}
	if dtype := precisionOf(scores); vector.Converts(dtype) {
		return c.Round(value, dtype)
	}
	return value
}

func (c *compiler) power(x rows.Value, exponent float64) rows.Value {
	switch {
	case exponent < 0:
		return c.Combine(vector.Divide, c.Number(1), c.power(x, -exponent))
	case exponent == 0.5:
		return c.Apply(vector.Sqrt, x)
	case exponent == 1:
		return x
	default:
		return c.Combine(vector.Multiply, c.power(x, exponent-1), x)
	}
}

func (c *compiler) softmax(x rows.Value, logarithm bool) rows.Value {
	shifted := c.Combine(vector.Subtract, x, c.Reduce(rows.Largest, x))
	weights := c.Apply(vector.Exp, shifted)
	sum := c.Reduce(rows.Sum, weights)
	if logarithm {
		return c.Combine(vector.Subtract, shifted, c.Reduce(rows.Log, sum))
	}
	return c.Combine(vector.Divide, weights, sum)
}

// store adds the results. Values that differ only in shape share one.
func (c *compiler) store(needed []*ir.Value) (stored []*ir.Value, resultOf map[*ir.Value]int) {
	type contents struct {
		value rows.Value
		dtype tensor.DType
	}
	resultOf = map[*ir.Value]int{}
	byContents := map[contents]int{}
	for _, value := range needed {
		row, isRows := c.values[value]
		key := contents{value: row, dtype: value.Tensor.DType}
		if position, isStored := byContents[key]; isStored && isRows {
			resultOf[value] = position
			continue
		}
		resultOf[value], byContents[key] = len(stored), len(stored)
		stored = append(stored, value)
		if isRows {
			c.Store(c.AddTensor(rows.Tensor{Role: rows.EachRow, Width: row.Width}), row)
		} else {
			c.storeTotal(c.totals[slices.IndexFunc(c.totals, func(t total) bool { return t.of == value })])
		}
	}
	return stored, resultOf
}

// storeTotal keeps the longer side along the vectors.
func (c *compiler) storeTotal(t total) {
	role, deep, wide := rows.Total, t.left, t.right
	if deep.Width > wide.Width {
		role, deep, wide = rows.TurnedTotal, wide, deep
	}
	c.Outer(c.AddTensor(rows.Tensor{Role: role, Depth: deep.Width, Width: wide.Width}), deep, wide)
}

func (c *compiler) fillInner(inner *ir.Graph, stored []*ir.Value) {
	isInside := func(value *ir.Value) bool {
		_, isNumber := match.NumberIn(value)
		return c.isInside[value.Node] || isNumber && value.Tensor != nil && needNothingBut([]*ir.Node{value.Node}, nil)
	}
	for _, node := range c.group.nodes {
		copyInto(inner, node.Results[0], isInside)
	}
	inner.Finish(generic.Map(stored, func(value *ir.Value) *ir.Value { return ownedIn(inner, value) }))
}
