package fuse

import (
	"maps"
	"slices"

	"executorch_go/internal/planner/ir"
)

// maxRepeated bounds the nodes that are repeated for one value.
const maxRepeated = 16

// RepeatCheapSteps lets the backward pass work out again what takes a pass at most, where less is then kept for it:
// a widened copy, a sigmoid, a normalised input. Rows then fuses those steps into their readers, so they cost no memory.
func RepeatCheapSteps(graph *ir.Graph, largeBytes int64) {
	forward, backward := passes(graph)
	if graph.HasWrites() || len(backward) == 0 {
		return
	}
	r := repeater{graph: graph, largeBytes: largeBytes, isKept: map[*ir.Value]bool{}, recipes: map[*ir.Value]recipe{}}
	isRead := map[*ir.Value]bool{}
	for _, node := range backward {
		for _, arg := range node.Args() {
			isRead[arg] = true
			isRead[arg.Unviewed()] = true
		}
	}
	// What cannot be repeated is kept in any case, so others may start from it.
	for _, node := range forward {
		for _, value := range node.Results {
			r.isKept[value] = isRead[value] && !node.IsView() && !isCheap(node)
		}
	}
	for _, node := range forward {
		if len(node.Results) == 1 && isCheap(node) {
			r.decide(node.Results[0], isRead[node.Results[0]])
		}
	}
	for _, node := range backward {
		repeated := map[*ir.Node]*ir.Node{}
		for position, arg := range node.Args() {
			node.SetArg(position, r.repeat(arg, node, repeated))
		}
	}
}

// recipe is how a value can be worked out again.
type recipe struct {
	nodes int
	// needs has the large tensors that it starts from and that are not kept otherwise.
	needs map[*ir.Value]bool
	// usesKept means that it starts from a large one that is.
	usesKept bool
}

type repeater struct {
	graph      *ir.Graph
	largeBytes int64
	isKept     map[*ir.Value]bool
	// recipes has the values that are better repeated than kept.
	recipes map[*ir.Value]recipe
}

func isCheap(node *ir.Node) bool {
	op := operationOf(node)
	return op != nil && op.isCheap
}

func (r *repeater) decide(value *ir.Value, isRead bool) {
	bytes := value.Tensor.Bytes()
	if !isLarge(value, r.largeBytes) {
		return
	}
	own := recipe{nodes: 1, needs: map[*ir.Value]bool{}}
	for _, arg := range value.Node.Args() {
		source := arg.Unviewed()
		earlier, hasRecipe := r.recipes[source]
		const negligible = 8
		switch {
		case source.Node == nil || source.Tensor == nil || source.Tensor.Bytes()*negligible <= bytes:
		case r.isKept[source]:
			own.usesKept = true
		case hasRecipe:
			own.nodes += earlier.nodes
			own.usesKept = own.usesKept || earlier.usesKept
			maps.Copy(own.needs, earlier.needs)
		default:
			own.needs[source] = true
		}
	}
	var needed int64
	for source := range own.needs {
		if r.isKept[source] {
			own.usesKept = true
		} else {
			needed += source.Tensor.Bytes()
		}
	}
	// At equal cost, a function of one tensor is repeated, since others may share that. A sum of two is kept.
	isBetter := needed < bytes || needed == bytes && len(own.needs) == 1 && !own.usesKept
	if !isBetter || own.nodes > maxRepeated {
		r.isKept[value] = isRead
		return
	}
	r.recipes[value] = own
	for source := range own.needs {
		r.isKept[source] = r.isKept[source] || isRead
	}
}

// repeat gives a reader its own copy of a value that has a recipe, or of a view of one.
func (r *repeater) repeat(value *ir.Value, reader *ir.Node, repeated map[*ir.Node]*ir.Node) *ir.Value {
	if _, hasRecipe := r.recipes[value.Unviewed()]; !hasRecipe {
		return value
	}
	node := value.Node
	if repeated[node] == nil {
		var args []*ir.Value
		for _, arg := range node.Args() {
			args = append(args, r.repeat(arg, reader, repeated))
		}
		repeated[node] = r.graph.Twin(node, args)
		repeated[node].InsertBefore(reader)
	}
	return repeated[node].Results[slices.Index(node.Results, value)]
}
