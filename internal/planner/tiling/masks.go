package tiling

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/labels"
	"executorch_go/tensor"
)

// An attention mask has an element for each pair of positions, but is computed from vectors over them. So a tile can
// derive its own rows of it, and the whole is never made.

// EdgesName is the kernel that runs its inner graph in tiles as Name does, and keeps only the columns at which each
// row of the resulting bools changes. A fourth argument has the sizes that its result is expanded to, but the last.
const EdgesName = "mask_edges"

// A row of a mask has two edges, or a few more with padding or several documents.
const usualEdges = 4

// Derivation is how some rows of a mask are computed.
type Derivation struct {
	graph *ir.Graph
	mask  place
	// Sources are what it starts from.
	Sources []*ir.Value
	isKnown map[place]bool
	cuts    bool
}

// DerivationOf is nil unless a value is a mask of more than some elements, with rows in a dimension.
func DerivationOf(graph *ir.Graph, value *ir.Value, dim int, leastElements int64) *Derivation {
	if count(value) <= leastElements || dim < 0 || dim != value.Rank()-2 || !graph.CanCompute(value.Shape()...) {
		return nil
	}
	d := &Derivation{graph: graph, mask: place{value: value, dim: dim}, isKnown: map[place]bool{}}
	if !d.isPairwise(value) || !d.follow(d.mask) || !d.cuts {
		return nil
	}
	return d
}

// isPairwise reports whether a value has the mask's rows in one dimension and its columns in another.
func (d *Derivation) isPairwise(value *ir.Value) bool {
	shape, matrix := value.Shape(), d.mask.value.Shape()[d.mask.dim:]
	rows := slices.Index(shape, matrix[0])
	return rows >= 0 && !slices.Contains(matrix, ir.One) && slices.Contains(slices.Delete(shape, rows, rows+1), matrix[1])
}

// operandsOf gives the arguments of a value's node, each with the dimension that its rows come from. It is nil if the
// node cannot give some rows alone.
func (d *Derivation) operandsOf(p place) (operands []place) {
	node := p.value.Node
	if p.value.Origin != ir.Result || node.Region() != d.graph.Body || len(node.Results) != 1 || !node.IsPure() || isProduct(node) {
		return nil
	}
	l := labels.Of(node, d.graph.Sizes)
	if l == nil || !d.graph.CanCompute(p.value.Shape()...) || slices.ContainsFunc(node.Args(), isListOfTensors) {
		return nil
	}
	rows := l.OfResult[p.dim]
	if rows == labels.Fixed || rows == l.Shifted {
		return nil
	}
	for _, arg := range node.Args() {
		operand := place{value: arg, dim: Whole}
		if position := slices.Index(l.Operands, arg); position >= 0 {
			operand.dim = slices.Index(l.OfOperand[position], rows)
		}
		if operand.dim != Whole && operand.size() != p.size() {
			return nil
		}
		operands = append(operands, operand)
	}
	return operands
}

func (d *Derivation) follow(p place) bool {
	if d.isKnown[p] || p.value.Origin == ir.Literal {
		return true
	}
	d.isKnown[p] = true
	if !d.isPairwise(p.value) {
		d.Sources = append(d.Sources, p.value)
		d.cuts = d.cuts || p.dim != Whole
		return true
	}
	if p.dim == Whole || len(d.isKnown) > maxReach {
		return false
	}
	operands := d.operandsOf(p)
	return operands != nil && !slices.ContainsFunc(operands, func(operand place) bool { return !d.follow(operand) })
}

// derive appends the nodes that give a tile's part of a value.
func (d *draft) derive(how *Derivation, p place) *ir.Value {
	if p.dim == Whole {
		return d.inner.Import(p.value)
	}
	if d.parts[p] != nil {
		return d.parts[p]
	}
	if !how.isPairwise(p.value) {
		d.parts[p] = d.addPart(p)
		return d.parts[p]
	}
	var args []*ir.Value
	for _, operand := range how.operandsOf(p) {
		args = append(args, d.derive(how, operand))
	}
	twin := d.inner.Twin(p.value.Node, args)
	twin.Results[0].SetType(p.value.Tensor.DType, d.shapeInTile(p))
	d.restateShape(twin)
	d.inner.Body.Append(twin)
	d.parts[p] = twin.Results[0]
	return d.parts[p]
}

// Edges adds the kernel EdgesName. It gives the edges of where a mask differs from a number, expanded to a shape.
func (d *Derivation) Edges(number float64, shape []ir.Size, options Options) *ir.Value {
	mask, stack := d.mask.value, shape[:len(shape)-1]
	length := d.mask.size()
	whole := extent{length: length, rowSize: d.graph.Sizes.Multiply(slices.Delete(mask.Shape(), d.mask.dim, d.mask.dim+1)...)}
	settings := &Settings{Elements: options.Elements, FewestRows: 1, MostRows: length.Bound(), Results: []int{len(stack) - 1}}
	tiles := newDraft(d.graph, mask.Node, settings, whole)
	tiles.kernel.Kernel = EdgesName
	tiles.inner.AddInput(d.graph.Numbers(stack))

	rows := tiles.derive(d, d.mask)
	if mask.Tensor.DType != tensor.Bool {
		rows = tiles.inner.AtEnd().Add(ir.Operator, "aten::ne.Scalar_out", tensor.Bool, rows.Shape(), rows, tiles.inner.Literal(number))
	}
	tiles.inner.Finish([]*ir.Value{rows})

	edges := d.graph.Sizes.Atom(shape[len(shape)-1].Bound())
	edges.Symbol.Guess = func(ir.Measure) int64 { return usualEdges }
	return d.graph.AddTensor(tiles.kernel, tensor.Int32, append(slices.Clone(stack), edges))
}
