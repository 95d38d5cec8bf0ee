package passes

import (
	"slices"

	"executorch_go/internal/planner/ir"
)

// dropDeadNodes keeps what the outputs and the state depend on, and the operators that are called only to check.
// When a joint graph has only its user outputs, that drops the whole backward pass.
func dropDeadNodes(graph *ir.Graph) {
	n := needs{values: make([]bool, graph.ValueCount()), nodes: map[*ir.Node]bool{}}
	for node := range graph.Walk() {
		isCheck := node.Kind == ir.Operator && len(node.Results) == 0 && len(node.Writes) == 0
		if isCheck || node.Kind == ir.Commit || node.Kind == ir.Return {
			n.needNode(node)
		}
	}
	for len(n.pending) > 0 {
		value := n.pending[len(n.pending)-1]
		n.pending = n.pending[:len(n.pending)-1]
		n.needMakerOf(value)
	}

	for node := range graph.Walk() {
		switch {
		case node.Kind == ir.Yield:
		case !n.nodes[node]:
			node.Remove()
		case node.Kind == ir.If || node.Kind == ir.Loop:
			n.trim(node)
		}
	}
}

type needs struct {
	values []bool
	nodes  map[*ir.Node]bool
	// pending values are needed, but what they depend on has not been marked.
	pending []*ir.Value
	// places gives each result and carried value of a branch or a loop its position there.
	places map[*ir.Value]int
}

func (n *needs) need(values ...*ir.Value) {
	for _, value := range values {
		if !n.values[value.ID] {
			n.values[value.ID] = true
			n.pending = append(n.pending, value)
		}
	}
}

func (n *needs) needNode(node *ir.Node) {
	if n.nodes[node] {
		return
	}
	n.nodes[node] = true
	if node.Kind == ir.Loop {
		// Its arguments are needed one by one, but it always needs to know when to stop.
		yielded := node.Regions[0].Last().Args()
		n.need(yielded[len(yielded)-1])
	} else {
		n.need(node.Args()...)
	}
	if len(node.Regions) > 0 {
		n.notePlaces(node)
	}
	if owner := node.Region().Owner; owner != nil {
		n.needNode(owner)
	}
}

func (n *needs) notePlaces(node *ir.Node) {
	if n.places == nil {
		n.places = map[*ir.Value]int{}
	}
	for position, result := range node.Results {
		n.places[result] = position
	}
	for position, carried := range node.Carried {
		n.places[carried] = position
	}
}

func (n *needs) needMakerOf(value *ir.Value) {
	node := value.Node
	if node == nil {
		return
	}
	n.needNode(node)
	position := n.places[value]
	for _, region := range node.Regions {
		n.need(region.Last().Args()[position])
	}
	if node.Kind == ir.Loop {
		n.need(node.Args()[position], node.Results[position], node.Carried[position])
	}
}

// trim drops the results of a branch or a loop that nothing needs.
func (n *needs) trim(node *ir.Node) {
	results := node.Results
	neededOf := func(values []*ir.Value) []*ir.Value {
		var kept []*ir.Value
		for position, value := range values {
			if position >= len(results) || n.values[results[position].ID] {
				kept = append(kept, value)
			}
		}
		return kept
	}
	for _, region := range node.Regions {
		region.Last().SetArgs(neededOf(region.Last().Args()))
	}
	if node.Kind == ir.Loop {
		node.SetArgs(neededOf(node.Args()))
		node.Carried = neededOf(node.Carried)
	}
	node.Results = slices.Clip(neededOf(results))
}
