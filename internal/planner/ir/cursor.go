package ir

import (
	"slices"

	"executorch_go/internal/planner/ops"
	"executorch_go/program"
	"executorch_go/tensor"
)

// AddTensor gives a node one more result, which is declared row-major.
func (g *Graph) AddTensor(node *Node, dtype tensor.DType, shape []Size) *Value {
	result := g.AddResult(node, nil)
	result.SetType(dtype, shape)
	return result
}

// SetType declares a value anew.
func (v *Value) SetType(dtype tensor.DType, shape []Size) {
	v.Tensor = &program.Tensor{}
	v.dynamicShape = nil
	bounds := make([]int64, len(shape))
	for dim, size := range shape {
		bounds[dim] = size.Bound()
		if size.Symbol != nil {
			v.Tensor.Dynamic = true
			v.dynamicShape = slices.Clone(shape)
		}
	}
	v.Tensor.Layout = tensor.Contiguous(dtype, bounds...)
}

// Cursor adds nodes at one place. The graph must be able to compute every size that it is given.
type Cursor struct {
	graph       *Graph
	instruction int
	put         func(*Node)
}

// Before is a cursor in front of a node.
func (g *Graph) Before(next *Node) Cursor {
	return Cursor{graph: g, instruction: next.Instruction, put: func(node *Node) { node.InsertBefore(next) }}
}

// AtEnd is a cursor for an inner graph that is not finished.
func (g *Graph) AtEnd() Cursor {
	return Cursor{graph: g, instruction: g.owner.Instruction, put: g.Body.Append}
}

// Add adds a node with one tensor for a result, and returns that.
func (c Cursor) Add(kind Kind, operator string, dtype tensor.DType, shape []Size, args ...*Value) *Value {
	node := NewNode(kind, c.instruction, args...)
	node.Operator = operator
	c.put(node)
	return c.graph.AddTensor(node, dtype, shape)
}

// Reshape adds nothing if the value has the shape already.
func (c Cursor) Reshape(value *Value, shape []Size) *Value {
	if slices.Equal(value.Shape(), shape) {
		return value
	}
	return c.Add(Reshape, "", value.Tensor.DType, shape, value, c.graph.Numbers(shape))
}

// Expand adds nothing if the value has the shape already.
func (c Cursor) Expand(value *Value, shape []Size) *Value {
	if slices.Equal(value.Shape(), shape) {
		return value
	}
	return c.Add(Alias, ops.Expand, value.Tensor.DType, shape, value, c.graph.Numbers(shape), c.graph.Literal(false))
}

// Transpose exchanges the last two dimensions.
func (c Cursor) Transpose(value *Value) *Value {
	shape := value.Shape()
	order := make([]int64, len(shape))
	for dim := range order {
		order[dim] = int64(dim)
	}
	slices.Reverse(order[len(order)-2:])
	slices.Reverse(shape[len(shape)-2:])
	return c.Add(Alias, ops.Permute, value.Tensor.DType, shape, value, c.graph.Literal(order))
}

// Full is a tensor of one literal number.
func (c Cursor) Full(dtype tensor.DType, shape []Size, number any) *Value {
	return c.Add(Operator, ops.Full, dtype, shape, c.graph.Numbers(shape), c.graph.Literal(number))
}
