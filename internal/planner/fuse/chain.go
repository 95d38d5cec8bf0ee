package fuse

import (
	"slices"

	"executorch_go/internal/kernels/chain"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/system/generic"
)

const (
	// A chain frees nothing until it ends, so its tensors may total only this many large ones.
	chainShare = 8
	// With fewer nodes, a chain saves no call.
	fewestLinks = 3
)

// Chains makes one kernel of the kernels and views that follow each other, if their tensors are small and of fixed sizes.
func Chains(graph *ir.Graph, largeBytes int64) {
	if graph.HasWrites() {
		return
	}
	c := newChainer(graph)
	for _, node := range slices.Collect(graph.Body.Nodes()) {
		_, isLink := linkOf(node, largeBytes)
		if isLink && readsAny(node, c.isDeferred) || !isLink && !node.IsPure() || c.bytes > chainShare*largeBytes {
			c.finish(node, largeBytes)
			c = newChainer(graph)
		}
		switch {
		case isLink:
			c.add(node)
		case readsAny(node, c.isLink) || readsAny(node, c.isDeferred):
			c.deferred = append(c.deferred, node)
			c.isDeferred[node] = true
		}
	}
}

// chainer gathers one chain. The nodes among its links that need one of them are deferred until after it.
type chainer struct {
	graph              *ir.Graph
	links, deferred    []*ir.Node
	isLink, isDeferred map[*ir.Node]bool
	bytes              int64
}

func newChainer(graph *ir.Graph) *chainer {
	return &chainer{graph: graph, isLink: map[*ir.Node]bool{}, isDeferred: map[*ir.Node]bool{}}
}

func readsAny(node *ir.Node, makers map[*ir.Node]bool) bool {
	return slices.ContainsFunc(node.Args(), func(arg *ir.Value) bool { return makers[arg.Node] })
}

func (c *chainer) add(node *ir.Node) {
	c.links = append(c.links, node)
	c.isLink[node] = true
	for _, result := range node.Results {
		if !node.IsView() {
			c.bytes += result.Tensor.Bytes()
		}
	}
}

// finish puts the chain in front of a node, and the deferred nodes between the two.
func (c *chainer) finish(next *ir.Node, largeBytes int64) {
	if len(c.links) < fewestLinks || !slices.ContainsFunc(c.links, func(node *ir.Node) bool { return node.Inner != nil }) {
		return
	}
	w := chainWriter{places: map[*ir.Value]int{}}
	for _, node := range c.links {
		link, _ := linkOf(node, largeBytes)
		w.addLink(link, node)
	}
	needed := readOutside(c.links, c.isLink)
	kernel := AddKernel(c.graph, next, chain.Name, &w.Chain, w.operands, generic.Map(needed, w.addResult))
	kernel.Instruction = c.links[0].Instruction
	for _, node := range c.links {
		kernel.Inner.Copy(node)
	}
	kernel.Inner.Finish(generic.Map(needed, func(value *ir.Value) *ir.Value { return ownedIn(kernel.Inner, value) }))
	for position, value := range needed {
		if value.Viewed() == nil {
			kernel.Results[position].Tensor.DimOrder = value.Tensor.DimOrder
		}
		value.ReplaceWith(kernel.Results[position])
	}
	for _, node := range c.links {
		node.Remove()
	}
	for _, node := range c.deferred {
		node.InsertBefore(next)
	}
}

// chainWriter numbers a chain's tensors.
type chainWriter struct {
	chain.Chain
	places   map[*ir.Value]int
	operands []*ir.Value
}

func ints(numbers []int64) []int {
	return generic.Map(numbers, func(number int64) int { return int(number) })
}

func (w *chainWriter) declare(value *ir.Value) int {
	declared := value.Tensor
	w.Tensors = append(w.Tensors, chain.Declared{DType: uint8(declared.DType), Sizes: ints(declared.Sizes), Strides: ints(declared.Strides())})
	w.places[value] = len(w.Tensors) - 1
	return w.places[value]
}

func (w *chainWriter) addLink(link linked, node *ir.Node) {
	for _, operand := range link.operands {
		if _, isPlaced := w.places[operand]; !isPlaced {
			w.Given = append(w.Given, w.declare(operand))
			w.operands = append(w.operands, operand)
		}
		link.Args = append(link.Args, w.places[operand])
	}
	link.Results = generic.Map(node.Results, w.declare)
	w.Links = append(w.Links, link.Link)
}

// addResult comes after all links. A view is copied, since a kernel's results share no memory.
func (w *chainWriter) addResult(value *ir.Value) Result {
	place := w.places[value]
	if value.Viewed() != nil {
		w.Links = append(w.Links, chain.Link{Args: []int{place}, Results: []int{w.declare(value)}})
	}
	w.Given = append(w.Given, w.places[value])
	return Result{DType: value.Tensor.DType, Shape: value.Shape()}
}
