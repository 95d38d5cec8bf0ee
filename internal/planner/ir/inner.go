package ir

import (
	"slices"

	"executorch_go/internal/system/generic"
)

// AddInner gives a Kernel an empty inner graph, with an input for each of its arguments so far.
func (g *Graph) AddInner(kernel *Node) *Graph {
	inner := New()
	inner.Sizes = g.Sizes
	inner.outer = g
	inner.owner = kernel
	inner.copies = map[*Value]*Value{}
	kernel.Inner = inner
	for _, arg := range kernel.args {
		inner.copies[arg] = inner.inputFor(arg)
	}
	return inner
}

func (g *Graph) inputFor(outer *Value) *Value {
	input := g.newValueLike(Input, outer)
	input.Kept = &Kept{Index: len(g.Inputs)}
	input.graph = g
	g.Inputs = append(g.Inputs, input)
	return input
}

func (g *Graph) newValueLike(origin Origin, like *Value) *Value {
	value := g.NewValue(origin, nil)
	value.Tensor = like.Tensor
	value.dynamicShape = slices.Clone(like.dynamicShape)
	value.size = like.size
	return value
}

// Import returns what stands for a value of the outer graph in this inner one. That is the result of a node that
// Copy made, or else an input. The kernel gets an argument for it if it has none.
func (g *Graph) Import(outer *Value) *Value {
	if outer.Origin == Literal {
		return g.Literal(outer.Literal)
	}
	if g.copies[outer] == nil {
		g.copies[outer] = g.AddInput(outer)
	}
	return g.copies[outer]
}

// AddInput adds an argument and an input that Import does not know of. The kernel may give that a part of the value.
func (g *Graph) AddInput(outer *Value) *Value {
	g.owner.AddArg(outer)
	return g.inputFor(outer)
}

// Has reports whether Import would need no new argument.
func (g *Graph) Has(outer *Value) bool { return outer.Origin == Literal || g.copies[outer] != nil }

// Copy appends a twin of a node of the outer graph, which must have no regions and write nothing.
// The twin takes over the node's own inner graph.
func (g *Graph) Copy(outer *Node) {
	twin := g.Twin(outer, generic.Map(outer.args, g.Import))
	g.Body.Append(twin)
	if inner := outer.Inner; inner != nil {
		twin.Inner, inner.owner, inner.outer = inner, twin, g
	}
	for position, result := range outer.Results {
		g.copies[result] = twin.Results[position]
	}
}

// Twin returns a node like another, with new results and in no region.
func (g *Graph) Twin(node *Node, args []*Value) *Node {
	twin := NewNode(node.Kind, node.Instruction, args...)
	twin.Operator = node.Operator
	twin.Kernel = node.Kernel
	twin.Settings = node.Settings
	twin.Spread = node.Spread
	twin.Limit = node.Limit
	for _, result := range node.Results {
		like := g.newValueLike(Result, result)
		like.Node = twin
		twin.Results = append(twin.Results, like)
	}
	return twin
}

// Finish ends an inner graph, whose outputs stand for its kernel's results.
func (g *Graph) Finish(outputs []*Value) {
	g.Outputs = make([]Output, len(outputs))
	g.Body.Append(NewNode(Return, g.owner.Instruction, outputs...))
}

// Outermost follows an input of an inner graph out to the value that its kernel is given.
func (v *Value) Outermost() *Value {
	for v.graph != nil {
		v = v.graph.owner.args[v.Kept.Index]
	}
	return v
}

// PrependArg gives a kernel a new first argument, which its inner graph does not read.
func (n *Node) PrependArg(value *Value) {
	n.SetArgs(slices.Insert(slices.Clone(n.args), 0, value))
	inner := n.Inner
	input := inner.inputFor(value)
	inner.Inputs = slices.Insert(inner.Inputs[:len(inner.Inputs)-1], 0, input)
	for position, input := range inner.Inputs {
		input.Kept.Index = position
	}
}
