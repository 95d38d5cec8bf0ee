package tiling

import (
	"slices"

	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/system/generic"
)

// A table is a constant with a row for each word, such as an embedding or a head. It may be larger than several layers.
const (
	// A table has at least that many rows for each column, or in all. A layer's own weights seldom do.
	tallness, fewestWords = 6, 30_000
	// It fills at least that many tiles.
	fewestTableTiles = 2
	// Looking up one row may map up to 2 MiB around it.
	rowsLookedUpAtOnce = 32
)

// Tables has products and lookups read a table some rows at a time, so that the runner may release the others.
// It does so whatever the memory limit, since the order of a sum must not depend on that.
func Tables(graph *ir.Graph, tileBytes int64) {
	for node := range graph.Walk() {
		switch {
		case node.Kernel == Name:
			Tables(node.Inner, tileBytes)
		case len(node.Results) != 1 || len(node.Writes) > 0 || node.Results[0].Rank() == 0:
		case node.Kernel == product.Name:
			tileProduct(graph, node, tileBytes)
		case node.Kernel == ops.PackedRowsKernel:
			tileLookup(graph, node, 0, tileBytes)
		case node.Operator == ops.Embedding:
			tileLookup(graph, node, 1, tileBytes)
		}
	}
}

func isTall(rows, columns int64) bool { return rows >= min(tallness*columns, fewestWords) }

// rowsOfTable gives the dimension in which a value has the stored rows of a table.
func rowsOfTable(value *ir.Value, tileBytes int64) (dim int, isTable bool) {
	if value.Rank() != 2 || value.IsDynamic() {
		return 0, false
	}
	if outer := value.Outermost(); outer != value {
		return rowsOfTable(outer, tileBytes)
	}
	if source := match.Transposed(value); source != nil {
		dim, isTable = rowsOfTable(source, tileBytes)
		return 1 - dim, isTable
	}
	stored := value.Tensor
	isLarge := isTall(stored.Sizes[0], stored.Sizes[1]) && stored.Bytes() >= fewestTableTiles*tileBytes
	return 0, isLarge && value.Origin == ir.Constant && stored.IsContiguous()
}

// tableProduct is a product whose weight is a table.
type tableProduct struct {
	left, weight int
	// cuts has the dimension in which the weight is cut, and its scales if it has any, by their positions.
	cuts map[int]int
	// isSummed means that the table's rows are the depth. Otherwise they are the columns of the result.
	isSummed bool
}

func tableProductOf(node *ir.Node, tileBytes int64) (p tableProduct, isFound bool) {
	rule, packed := node.Op().Product, node.Settings.(*product.Kernel).Packed
	p = tableProduct{left: rule.Left, weight: rule.Left + 1}
	dim, isTable := rowsOfTable(node.Arg(p.weight), tileBytes)
	p.cuts = map[int]int{p.weight: dim}
	if packed == nil {
		p.isSummed = (dim == 0) != rule.Transposed
		return p, isTable
	}
	// The scales and any zeros follow the levels.
	for _, position := range []int{p.weight + 1, p.weight + 2} {
		if node.Arg(position).Tensor != nil {
			p.cuts[position] = 0
		}
	}
	p.isSummed = !packed.Transposed
	return p, isTable && dim == 0 && isTall(packed.Rows, packed.Columns)
}

// biasOf gives the position of a product's bias.
func biasOf(node *ir.Node) (position int, hasBias bool) {
	position, mayHaveBias := map[string]int{ops.AddMM: 0, ops.Linear: 2}[node.Operator]
	return position, mayHaveBias && node.Arg(position).Tensor != nil
}

func tileProduct(graph *ir.Graph, node *ir.Node, tileBytes int64) {
	p, isFound := tableProductOf(node, tileBytes)
	if !isFound {
		return
	}
	weight, x, result := node.Arg(p.weight), node.Arg(p.left), node.Results[0]
	length := weight.Shape()[p.cuts[p.weight]]
	bias, hasBias := biasOf(node)
	lastOf := func(value *ir.Value) place { return place{value: value, dim: value.Rank() - 1} }
	spansTable := func(value *ir.Value) bool { return value.Rank() > 0 && lastOf(value).size() == length }
	// Each tile would add a bias to a sum.
	if p.isSummed && (hasBias || !spansTable(x)) || !p.isSummed && !spansTable(result) {
		return
	}

	rowBytes := weight.Tensor.Bytes() / length.Fixed
	rows := max(1, tileBytes/rowBytes)
	settings := &Settings{FewestRows: rows, MostRows: rows, MappedBytes: tileBytes}
	d := newDraft(graph, node, settings, extent{length: length, rowSize: ir.One})
	var args []*ir.Value
	for position, arg := range node.Args() {
		dim, isOfTable := p.cuts[position]
		switch {
		case isOfTable:
			args = append(args, d.addPart(place{value: arg, dim: dim}))
			settings.Releases = append(settings.Releases, len(d.kernel.Args())-1)
		case p.isSummed && position == p.left, hasBias && position == bias && spansTable(arg):
			args = append(args, d.addPart(lastOf(arg)))
		default:
			args = append(args, d.inner.Import(arg))
		}
	}
	cut := lastOf(result)
	if p.isSummed {
		cut.dim = Summed
	}
	d.replace(node, args, cut.dim, result.Shape(), graph)
}

// tileLookup takes the position of the indices. The node's other tensors are the table's.
func tileLookup(graph *ir.Graph, node *ir.Node, indices int, tileBytes int64) {
	given, result := node.Arg(indices), node.Results[0]
	dim, isTable := rowsOfTable(node.Arg(1-indices), tileBytes)
	if !isTable || dim != 0 || given.Tensor == nil || !graph.CanCompute(slices.Concat(given.Shape(), result.Shape())...) || result.Escapes() {
		return
	}
	length := graph.Sizes.Multiply(given.Shape()...)
	if length.Bound() <= rowsLookedUpAtOnce {
		return
	}
	flat := graph.Before(node).Reshape(given, []ir.Size{length})
	settings := &Settings{FewestRows: rowsLookedUpAtOnce, MostRows: rowsLookedUpAtOnce, MappedBytes: tileBytes, LooksUp: true}
	d := newDraft(graph, node, settings, extent{length: length, rowSize: ir.One})
	args := generic.Map(node.Args(), func(arg *ir.Value) *ir.Value {
		if arg == given {
			return d.addPart(place{value: flat})
		}
		whole := d.inner.Import(arg)
		if arg.Tensor != nil {
			settings.Releases = append(settings.Releases, whole.Kept.Index)
		}
		return whole
	})
	d.replace(node, args, 0, []ir.Size{length, result.Shape()[result.Rank()-1]}, graph)
}

// replace finishes a kernel that is one node on some arguments. Its result has a shape, and is cut in a dimension.
func (d *draft) replace(node *ir.Node, args []*ir.Value, dim int, shape []ir.Size, graph *ir.Graph) {
	old := node.Results[0]
	whole := graph.AddTensor(d.kernel, old.Tensor.DType, shape)
	twin := d.inner.Twin(node, args)
	if dim != Summed {
		twin.Results[0].SetType(old.Tensor.DType, d.shapeInTile(place{value: whole, dim: dim}))
	}
	d.inner.Body.Append(twin)
	d.inner.Finish(twin.Results)
	d.settings.Results = []int{dim}
	old.ReplaceWith(graph.Before(node).Reshape(whole, old.Shape()))
	node.Remove()
}
