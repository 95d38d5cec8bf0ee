package ir

import (
	"slices"

	"executorch_go/program"
)

// Origin says where a value comes from.
type Origin string

// The origins. Only the last three have a Node.
const (
	Literal  Origin = "literal"
	Input    Origin = "input"
	Constant Origin = "constant"
	// Empty is a tensor with no elements.
	Empty Origin = "empty"
	// State is a parameter or a buffer, as it is when a call begins.
	State  Origin = "state"
	Result Origin = "result"
	// Updated is an argument after its node has written to it.
	Updated Origin = "updated"
	// Carried is passed from one pass of a loop to the next.
	Carried Origin = "carried"
)

// Value is a tensor with any strides, a number or a list.
type Value struct {
	ID     int
	Origin Origin
	Node   *Node
	// Literal holds the value if Origin is Literal.
	Literal any
	// Tensor is the file's declaration. It is nil for anything but a tensor.
	Tensor *program.Tensor
	// Kept describes a constant, an empty tensor, state or an input. It is nil for any other value.
	Kept *Kept

	dynamicShape []Size
	// size is what an integer is known to be.
	size *Size
	// graph is set for an input of an inner graph.
	graph *Graph
	uses  []Use
}

// Kept describes a tensor that outlasts a call.
type Kept struct {
	// Index is its place among the values of the file's method.
	Index int
	// Name is empty if the file has none.
	Name string
	// Shared state is one tensor for all methods that have state at its address.
	Shared    bool
	Trainable bool
	// Written means that a call changes it.
	Written bool
	// Varies means that the runner replaces a constant with a tensor that changes between calls.
	Varies bool
}

// Use is one argument of a node.
type Use struct {
	Node     *Node
	Position int
}

// Uses lists the arguments that are this value, in no order. Any change to the graph may change the list.
func (v *Value) Uses() []Use { return v.uses }

// ReplaceWith makes every use of the value a use of another.
func (v *Value) ReplaceWith(other *Value) {
	for len(v.uses) > 0 && other != v {
		use := v.uses[len(v.uses)-1]
		use.Node.SetArg(use.Position, other)
	}
}

// Maker returns the node that has the value among its results, if that is of the given kind.
func (v *Value) Maker(kind Kind) *Node {
	if v.Origin == Result && v.Node.Kind == kind {
		return v.Node
	}
	return nil
}

// Viewed returns the value whose memory this one shows, or nil if it is no view.
func (v *Value) Viewed() *Value {
	if v.Origin == Result && v.Node.IsView() {
		return v.Node.Args()[0]
	}
	return nil
}

// Unviewed follows Viewed back to a value that is no view.
func (v *Value) Unviewed() *Value {
	for v.Viewed() != nil {
		v = v.Viewed()
	}
	return v
}

// Escapes reports whether the value's memory may be written to, or reaches the caller.
// Such a value must be made anew in each call, and cannot stand in for an equal one.
func (v *Value) Escapes() bool {
	return slices.ContainsFunc(v.uses, func(use Use) bool {
		switch use.Node.Kind {
		case Return, Yield, Loop:
			return true
		case Dense:
			// Its result may be this very tensor.
			return slices.ContainsFunc(use.Node.Results, (*Value).Escapes)
		default:
			return use.Node.WritesTo(use.Position)
		}
	})
}
