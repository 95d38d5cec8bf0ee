package ir

import "iter"

// Region is nodes that run one after another.
type Region struct {
	// Owner is the If or Loop that holds the region. It is nil for a graph's setup and body.
	Owner *Node

	first, last *Node
}

// Last is the Yield or Return that ends a finished region.
func (r *Region) Last() *Node { return r.last }

// Nodes visits the region's own nodes in order. The visitor may remove or move the node that it is given,
// and insert others before it.
func (r *Region) Nodes() iter.Seq[*Node] {
	return func(visit func(*Node) bool) {
		for node := r.first; node != nil; {
			next := node.next
			if !visit(node) {
				return
			}
			node = next
		}
	}
}

func (r *Region) walk(visit func(*Node) bool) bool {
	for node := range r.Nodes() {
		for _, inner := range node.Regions {
			if !inner.walk(visit) {
				return false
			}
		}
		if !visit(node) {
			return false
		}
	}
	return true
}

// Walk visits the nodes of the setup, and then those of the body, as Nodes does.
// The nodes inside a branch or a loop come before that.
func (g *Graph) Walk() iter.Seq[*Node] {
	return func(visit func(*Node) bool) {
		if g.Setup.walk(visit) {
			g.Body.walk(visit)
		}
	}
}

// Append puts a node last, taking it from wherever it was.
func (r *Region) Append(node *Node) {
	node.unlink()
	r.link(node, r.last, nil)
}

// InsertBefore puts the node just before another, taking it from wherever it was.
func (n *Node) InsertBefore(other *Node) {
	n.unlink()
	other.region.link(n, other.previous, other)
}

// Remove takes a node out of the graph, with all that it holds. Its results must be left with no uses.
func (n *Node) Remove() {
	for _, region := range n.Regions {
		for inner := range region.Nodes() {
			inner.Remove()
		}
	}
	n.SetArgs(nil)
	n.unlink()
}

func (r *Region) link(node, previous, next *Node) {
	node.region, node.previous, node.next = r, previous, next
	if previous == nil {
		r.first = node
	} else {
		previous.next = node
	}
	if next == nil {
		r.last = node
	} else {
		next.previous = node
	}
}

func (n *Node) unlink() {
	if n.region == nil {
		return
	}
	if n.previous == nil {
		n.region.first = n.next
	} else {
		n.previous.next = n.next
	}
	if n.next == nil {
		n.region.last = n.previous
	} else {
		n.next.previous = n.previous
	}
	n.region, n.previous, n.next = nil, nil, nil
}
