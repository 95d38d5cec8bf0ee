package fuse

import (
	"cmp"
	"slices"

	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
)

const (
	maxGroup = 128
	// With more elements than this in rows shorter than a vector, PyTorch is faster.
	maxNarrowElements = 4096
)

// Rows makes one kernel of each run of nodes that work row by row: norms, rotary embeddings, activations, LoRA's thin
// products, and the gradients of these. It needs no patterns. Tensors of at least largeBytes are worth planning for.
func Rows(graph *ir.Graph, largeBytes int64) {
	if graph.HasWrites() {
		return
	}
	g := grouper{graph: graph, groupOf: map[*ir.Node]*group{}, order: map[*ir.Node]int{}}
	lastForward := graph.LastForward()
	g.kept = keptForBackward(graph, largeBytes)
	visited := 0
	for node := range graph.Body.Nodes() {
		visited++
		g.order[node] = visited
		g.visit(node)
		if node == lastForward || len(node.Regions) > 0 || node.Kind == ir.Commit {
			g.closeAll()
		}
		if node == lastForward {
			g.kept = nil
		}
	}
	for _, found := range g.groups {
		slices.SortFunc(found.nodes, func(a, b *ir.Node) int { return cmp.Compare(g.order[a], g.order[b]) })
		if found.isWorthAKernel(largeBytes) {
			compile(graph, found)
		}
	}
}

// group is nodes with the same number of rows. It is open to more until another node reads one of its results,
// so all of it can run where its last node stands.
type group struct {
	rows     ir.Size
	nodes    []*ir.Node
	isClosed bool
}

type grouper struct {
	graph   *ir.Graph
	groups  []*group
	groupOf map[*ir.Node]*group
	order   map[*ir.Node]int
	// groups[:closed] are all closed.
	closed int
	// kept has the large values that the backward pass reads. A group ends at each, so that what follows can be
	// computed again from there.
	kept map[*ir.Value]bool
}

func rowCount(graph *ir.Graph, value *ir.Value) ir.Size {
	return graph.Sizes.Multiply(leadingSizes(value)...)
}

func (g *grouper) operation(node *ir.Node) *rowOperation {
	op := operationOf(node)
	if op == nil || !g.graph.CanCompute(op.over.Shape()...) {
		return nil
	}
	return op
}

func (g *grouper) visit(node *ir.Node) {
	if g.isHelper(node) {
		return
	}
	op := g.operation(node)
	if op == nil {
		g.close(node.Args()...)
		return
	}
	joined := &group{rows: rowCount(g.graph, op.over)}
	if op.factor != nil {
		g.close(op.factor)
	}
	size := 0
	for _, operand := range op.operands {
		if source := g.openGroupOf(operand); source != nil && g.mayJoin(op, operand, joined.rows) {
			size += len(source.nodes)
		} else {
			g.close(operand)
		}
	}
	if size > maxGroup {
		g.close(op.operands...)
	}
	for _, operand := range op.operands {
		if source := g.openGroupOf(operand); source != nil && source != joined {
			g.add(joined, source.nodes...)
			source.nodes, source.isClosed = nil, true
		}
	}
	if op.isView && len(joined.nodes) == 0 {
		return
	}
	if op.helper != nil {
		g.add(joined, op.helper)
	}
	g.add(joined, node)
	g.groups = append(g.groups, joined)
}

// isHelper moves a node that only serves an operation next to that, to be taken along with it.
func (g *grouper) isHelper(node *ir.Node) bool {
	if len(node.Results) != 1 || len(node.Results[0].Uses()) != 1 || node.Kind != ir.List && node.Kind != ir.Alias {
		return false
	}
	user := node.Results[0].Uses()[0].Node
	if user.Region() != g.graph.Body {
		return false
	}
	op := g.operation(user)
	if op == nil || op.helper != node {
		return false
	}
	node.InsertBefore(user)
	return true
}

func (g *grouper) add(to *group, nodes ...*ir.Node) {
	for _, node := range nodes {
		g.groupOf[node] = to
	}
	to.nodes = append(to.nodes, nodes...)
}

func (g *grouper) openGroupOf(value *ir.Value) *group {
	if found := g.groupOf[value.Node]; found != nil && !found.isClosed {
		return found
	}
	return nil
}

func (g *grouper) mayJoin(op *rowOperation, operand *ir.Value, rows ir.Size) bool {
	isCut := !op.isView && g.kept[wholeOf(operand)]
	return !isCut && g.groupOf[operand.Node].rows == rows && !operationOf(operand.Node).isTotal
}

func (g *grouper) close(read ...*ir.Value) {
	for _, value := range read {
		if found := g.groupOf[value.Node]; found != nil {
			found.isClosed = true
		}
	}
}

func (g *grouper) closeAll() {
	for _, found := range g.groups[g.closed:] {
		found.isClosed = true
	}
	g.closed = len(g.groups)
}

// wholeOf looks through the views that show all of a tensor.
func wholeOf(value *ir.Value) *ir.Value {
	for value.Viewed() != nil && value.Viewed().Tensor != nil && value.Tensor != nil && value.Viewed().Tensor.Count() <= value.Tensor.Count() {
		value = value.Viewed()
	}
	return value
}

// passes splits the body into the forward and the backward pass. Both are empty if it has no gradients.
func passes(graph *ir.Graph) (forward, backward []*ir.Node) {
	nodes := slices.Collect(graph.Body.Nodes())
	last := slices.Index(nodes, graph.LastForward())
	if last < 0 {
		return nil, nil
	}
	return nodes[:last+1], nodes[last+1:]
}

// isLarge is false of a number for each row, however many rows the bounds allow.
func isLarge(value *ir.Value, largeBytes int64) bool {
	sizes := value.Tensor.Sizes
	return value.Tensor.Bytes() >= largeBytes && (len(sizes) == 0 || sizes[len(sizes)-1] > 1)
}

func keptForBackward(graph *ir.Graph, largeBytes int64) map[*ir.Value]bool {
	kept := map[*ir.Value]bool{}
	_, backward := passes(graph)
	for _, node := range backward {
		for _, arg := range node.Args() {
			if arg.Tensor != nil && isLarge(arg, largeBytes) {
				kept[wholeOf(arg)] = true
			}
		}
	}
	return kept
}

func (g *group) isWorthAKernel(largeBytes int64) bool {
	var computing, widest int
	var largest *ir.Value
	for _, node := range g.nodes {
		if node.IsView() || node.Kind == ir.List {
			continue
		}
		computing++
		for _, value := range append([]*ir.Value{node.Arg(0)}, node.Results...) {
			if _, isNumber := match.NumberIn(value); value.Tensor == nil || isNumber && value != node.Results[0] {
				continue
			}
			widest = max(widest, widthOf(value))
			if largest == nil || value.Tensor.Count() > largest.Tensor.Count() {
				largest = value
			}
		}
	}
	if computing == 0 || widest < vector.Lanes && largest.Tensor.Count() > maxNarrowElements {
		return false
	}
	// Alone, a node gains only memory that is paged in, or a place in the chain of the kernel before it.
	maker := g.nodes[0].Arg(0).Unviewed().Node
	return computing > 1 || largest.Tensor.Bytes() >= largeBytes || !largest.IsDynamic() && maker != nil && maker.Inner != nil
}
