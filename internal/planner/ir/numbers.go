package ir

import (
	"fmt"
	"slices"

	"executorch_go/internal/planner/ops"
)

// NoInstruction labels a node that computes a size, and stands for no instruction of the file.
const NoInstruction = -1

// CanCompute reports whether Number can give each of the sizes.
func (g *Graph) CanCompute(sizes ...Size) bool {
	for _, size := range sizes {
		for _, t := range termsOf(size) {
			if slices.ContainsFunc(t.atoms, func(atom *Symbol) bool { return !g.knows(atom) }) {
				return false
			}
		}
	}
	return true
}

func (g *Graph) knows(atom *Symbol) bool {
	return atom.Place != nil || g.ownAtoms[atom] != nil || g.outer != nil && g.outer.knows(atom)
}

// Define says that a value, which is set before every node of the body, holds an atom.
func (g *Graph) Define(atom Size, value *Value) {
	value.SetAsSize(atom)
	g.ownAtoms[atom.Symbol] = value
}

// Number returns an integer that holds a size. It is computed at the start of the body, so any node may read it.
func (g *Graph) Number(size Size) *Value {
	if size.Symbol == nil {
		return g.Literal(size.Fixed)
	}
	if g.isOuter(size) {
		return g.Import(g.outer.Number(size))
	}
	if value := g.ownAtoms[size.Symbol]; value != nil {
		return value
	}
	if place := size.Symbol.Place; place != nil {
		return g.scalar(size, ops.SizeAt, g.Inputs[place.Input], g.Literal(int64(place.Dim)))
	}
	terms := size.Symbol.terms
	operator, left, right := ops.AddNumbers, terms[:1], terms[1:]
	if len(terms) == 1 {
		operator = ops.MultiplyNumbers
		left = []term{{factor: 1, atoms: terms[0].atoms[:1]}}
		right = []term{{factor: terms[0].factor, atoms: terms[0].atoms[1:]}}
	}
	return g.scalar(size, operator, g.numberOf(left), g.numberOf(right))
}

func (g *Graph) numberOf(terms []term) *Value {
	size, _ := g.Sizes.sizeOf(slices.Clone(terms))
	return g.Number(size)
}

// isOuter reports whether the graph around this one can compute the sizes, once for all its kernels.
func (g *Graph) isOuter(sizes ...Size) bool { return g.outer != nil && g.outer.CanCompute(sizes...) }

// Numbers is Number for a list.
func (g *Graph) Numbers(sizes []Size) *Value {
	if !slices.ContainsFunc(sizes, func(size Size) bool { return size.Symbol != nil }) {
		fixed := make([]int64, len(sizes))
		for position, size := range sizes {
			fixed[position] = size.Fixed
		}
		return g.Literal(fixed)
	}
	if g.isOuter(sizes...) {
		return g.Import(g.outer.Numbers(sizes))
	}
	items := make([]*Value, len(sizes))
	for position, size := range sizes {
		items[position] = g.Number(size)
	}
	return g.atStart(List, "", items)
}

func (g *Graph) scalar(size Size, operator string, args ...*Value) *Value {
	value := g.atStart(Scalar, operator, args)
	value.SetAsSize(size)
	return value
}

// atStart makes each calculation once, unless it has been dropped since.
func (g *Graph) atStart(kind Kind, operator string, args []*Value) *Value {
	key := operator
	for _, arg := range args {
		key += fmt.Sprint(" ", arg.ID)
	}
	if made := g.calculations[key]; made != nil && made.region != nil {
		return made.Results[0]
	}
	node := NewNode(kind, NoInstruction, args...)
	node.Operator = operator
	g.PutAtStart(node)
	g.calculations[key] = node
	return g.AddResult(node, nil)
}

// PutAtStart moves a node that reads only sizes to follow the others that compute sizes.
func (g *Graph) PutAtStart(node *Node) {
	node.unlink()
	node.Instruction = NoInstruction
	previous := g.lastAtStart
	if previous == nil || previous.region != g.Body {
		previous = nil
		for next := g.Body.first; next != nil && next.Instruction == NoInstruction; next = next.next {
			previous = next
		}
	}
	if previous == nil {
		g.Body.link(node, nil, g.Body.first)
	} else {
		g.Body.link(node, previous, previous.next)
	}
	g.lastAtStart = node
}
