// Package ir is the graph that passes rewrite. Each value is set once, and knows its uses.
//
// A write in place is no exception: it ends the value that it changes, and gives an updated one over the same memory.
// Branches and loops are nodes that hold regions of other nodes. Validate states the rules in full.
package ir

import (
	"encoding/binary"
	"math"

	"executorch_go/internal/planner/ops"
	"executorch_go/program"
)

// Graph is one method.
type Graph struct {
	// Inputs has an entry for each of the method's inputs. A scalar is traced into the graph, and its entry is nil.
	Inputs []*Value
	// State lists the parameters and buffers in the file's order, even those that nothing uses.
	State []*Value
	// Setup runs once, when the method is loaded. Body runs on each call, and ends in a Return.
	Setup, Body *Region
	// Outputs describes the first arguments of that Return. Any further ones are what writes in place left behind.
	Outputs []Output

	// Sizes is shared with inner graphs.
	Sizes *Algebra
	// Presumes means that the graph is right only for calls whose dynamic inputs are not empty, and have the sizes
	// that their shapes here give them. Those may say more than the file does.
	Presumes bool

	values   int
	literals map[any]*Value

	// These serve Number.
	ownAtoms     map[*Symbol]*Value
	calculations map[string]*Node
	lastAtStart  *Node

	// An inner graph belongs to a kernel of an outer one, and has copies of some of the values there.
	outer  *Graph
	owner  *Node
	copies map[*Value]*Value
}

// Output is a result of the method.
type Output struct {
	// IsState means that the output is a parameter or a buffer itself. Any other output owns its memory.
	IsState    bool
	IsGradient bool
}

// New returns a graph with no nodes.
func New() *Graph {
	return &Graph{
		Setup:        &Region{},
		Body:         &Region{},
		Sizes:        newAlgebra(),
		literals:     map[any]*Value{},
		ownAtoms:     map[*Symbol]*Value{},
		calculations: map[string]*Node{},
	}
}

// ValueCount bounds the IDs of the graph's values, so that a slice can hold something for each.
func (g *Graph) ValueCount() int { return g.values }

// NewValue returns a value that is declared as a tensor is, or as no tensor if that is nil.
// Each size of a dynamic tensor starts as a symbol of its own.
func (g *Graph) NewValue(origin Origin, declared *program.Tensor) *Value {
	value := &Value{ID: g.values, Origin: origin, Tensor: declared}
	g.values++
	if declared != nil && declared.Dynamic {
		value.dynamicShape = g.Sizes.unrelatedSizes(declared)
	}
	return value
}

type (
	intsKey  string
	floatKey uint64
)

// Literal returns the one value for a literal, so that equal arguments are the same value.
// It takes nil, an int64, bool, float64 or string, or a slice of the first three.
func (g *Graph) Literal(literal any) *Value {
	key := literal
	switch literal := literal.(type) {
	case []int64:
		packed, _ := binary.Append(nil, binary.LittleEndian, literal)
		key = intsKey(packed)
	case float64:
		key = floatKey(math.Float64bits(literal))
	case []float64, []bool:
		return g.newLiteral(literal)
	}
	if g.literals[key] == nil {
		g.literals[key] = g.newLiteral(literal)
	}
	return g.literals[key]
}

func (g *Graph) newLiteral(literal any) *Value {
	value := g.NewValue(Literal, nil)
	value.Literal = literal
	return value
}

// AddResult gives a node one more result.
func (g *Graph) AddResult(node *Node, declared *program.Tensor) *Value {
	result := g.NewValue(Result, declared)
	result.Node = node
	node.Results = append(node.Results, result)
	return result
}

// AddWrite says that a node changes an argument in place, and returns the value that the argument becomes.
func (g *Graph) AddWrite(node *Node, position int) *Value {
	old := node.Args()[position]
	updated := g.NewValue(Updated, old.Tensor)
	updated.Node = node
	node.Writes = append(node.Writes, Write{Position: position, Updated: updated})
	return updated
}

// AddCarried gives a loop a value that starts as first, and returns it as the loop's body sees it.
// The body's Yield needs an argument for it, and the loop a result.
func (g *Graph) AddCarried(loop *Node, first *Value, declared *program.Tensor) *Value {
	carried := g.NewValue(Carried, declared)
	carried.Node = loop
	loop.AddArg(first)
	loop.Carried = append(loop.Carried, carried)
	return carried
}

// HasWrites reports whether a node writes in place before the final Commit. Values cannot then be read at will.
func (g *Graph) HasWrites() bool {
	for node := range g.Walk() {
		if len(node.Writes) > 0 && node.Kind != Commit {
			return true
		}
	}
	return false
}

// LastForward is the last node of the body that an output other than a gradient depends on, with the copies of outputs
// left aside. The backward pass follows it. It is nil if there is no such node, or no gradient.
// In a graph that waits for a gradient, it is the node that does.
func (g *Graph) LastForward() *Node {
	makers := map[*Node]bool{}
	hasGradients := false
	for position, output := range g.Outputs {
		hasGradients = hasGradients || output.IsGradient
		value := g.Body.last.args[position]
		if value.Maker(Copy) != nil || value.Maker(Dense) != nil {
			value = value.Node.args[0]
		}
		if !output.IsGradient && !output.IsState {
			makers[value.Node] = true
		}
	}
	for node := g.Body.last; node != nil && hasGradients; node = node.previous {
		if makers[node] || node.Operator == ops.IncomingGradient {
			return node
		}
	}
	return nil
}
