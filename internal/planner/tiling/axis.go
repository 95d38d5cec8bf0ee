package tiling

import (
	"cmp"
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/labels"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
)

// axis is a way to cut a region: a label for each node, and so a dimension for each value.
type axis struct {
	region  *region
	labelOf map[*ir.Node]labels.Label
	dimOf   map[*ir.Value]int
	// largest is the swollen value that the search began at.
	largest *ir.Value

	// flattens means that the dimensions before the cut one are merged with it somewhere, as a batch is with its
	// positions. The rows of all of them are then cut as one, and a tile has 1 for their sizes.
	flattens bool
	// batched has the arguments and outputs that have those dimensions apart.
	batched map[place]bool
	// slice is set if the region leaves out some rows, as a loss does the last position. The tiles then have only the
	// rest, which the kernel's arguments are cut down to.
	slice *ir.Node
}

// axis prefers the rows of matrices, and then the longest dimension. It is nil if none can be cut.
func (r *region) axis() *axis {
	largest := r.firstSwollen()
	if largest == nil {
		return nil
	}
	var dims []int
	for dim, size := range largest.Shape() {
		if size.Bound() > 1 {
			dims = append(dims, dim)
		}
	}
	preference := func(dim int) int64 {
		if dim == largest.Rank()-2 {
			return ir.NoBound
		}
		return largest.Tensor.Sizes[dim]
	}
	slices.SortStableFunc(dims, func(a, b int) int { return cmp.Compare(preference(b), preference(a)) })
	for _, dim := range dims {
		a := &axis{region: r, labelOf: map[*ir.Node]labels.Label{}, dimOf: map[*ir.Value]int{}, batched: map[place]bool{}, largest: largest}
		if !a.cut(largest, dim) || len(a.labelOf) != len(r.has) {
			continue
		}
		a.noteRows()
		if a.hasOneLength() {
			return a
		}
	}
	return nil
}

// firstSwollen prefers the result of a product.
func (r *region) firstSwollen() (first *ir.Value) {
	for _, node := range slices.Backward(r.sorted()) {
		value := node.Results[0]
		if r.is[value] && r.isInside[value] && (first == nil || isProduct(node) || !isProduct(first.Node)) {
			first = value
		}
	}
	return first
}

// isMade reports whether a value is made in the region and read there. Any other is read whole, or cut for each reader.
func (a *axis) isMade(value *ir.Value) bool {
	return a.region.isInside[value] && a.region.has[value.Node]
}

func (a *axis) cut(value *ir.Value, dim int) bool {
	if known, isCut := a.dimOf[value]; isCut {
		return known == dim
	}
	a.dimOf[value] = dim
	if !a.choose(value.Node, a.region.labels[value.Node].OfResult[dim]) {
		return false
	}
	for _, reader := range readersOf(value) {
		if !a.region.has[reader] || !a.isMade(value) {
			continue
		}
		l := a.region.labels[reader]
		for position, operand := range l.Operands {
			if operand == value && !a.choose(reader, l.OfOperand[position][dim]) {
				return false
			}
		}
	}
	return true
}

func (a *axis) choose(node *ir.Node, chosen labels.Label) bool {
	if known, isChosen := a.labelOf[node]; isChosen || chosen == labels.Fixed {
		return known == chosen && chosen != labels.Fixed
	}
	a.labelOf[node] = chosen
	l := a.region.labels[node]
	for position, operand := range l.Operands {
		if dim := slices.Index(l.OfOperand[position], chosen); a.isMade(operand) && (dim < 0 || !a.cut(operand, dim)) {
			return false
		}
	}
	dim := slices.Index(l.OfResult, chosen)
	return !slices.ContainsFunc(node.Results, func(result *ir.Value) bool {
		if dim < 0 {
			// No tile has the whole sum.
			return a.isMade(result)
		}
		return !a.cut(result, dim)
	})
}

// place is a tensor that is cut in a dimension.
type place struct {
	value *ir.Value
	dim   int
}

// placesAt lists the operands and the results of a node that are cut.
func (a *axis) placesAt(node *ir.Node) (places []place) {
	l := a.region.labels[node]
	for position, operand := range l.Operands {
		if dim := slices.Index(l.OfOperand[position], a.labelOf[node]); dim >= 0 {
			places = append(places, place{value: operand, dim: dim})
		}
	}
	for _, result := range node.Results {
		if dim, isCut := a.dimOf[result]; isCut {
			places = append(places, place{value: result, dim: dim})
		}
	}
	return places
}

func (p place) size() ir.Size { return p.value.Shape()[p.dim] }

// length is the number of rows that a place has.
func (a *axis) length(p place) ir.Size {
	if a.flattens && a.isMade(p.value) && !a.isTurned(p) || a.batched[p] {
		return a.region.graph.Sizes.Multiply(p.value.Shape()[:p.dim+1]...)
	}
	return p.size()
}

// isTurned is true of a transposed matrix, whose first dimension is no batch.
func (a *axis) isTurned(p place) bool {
	return p.value.Rank() == 2 && match.Transposed(p.value) != nil && p.dim == 1
}

// lengths gives the number of rows before and after the slice.
func (a *axis) lengths() (long, short ir.Size) {
	if a.slice == nil {
		all := a.length(place{value: a.largest, dim: a.dimOf[a.largest]})
		return all, all
	}
	sizes, dim := a.region.graph.Sizes, a.dimOf[a.slice.Results[0]]
	return sizes.Multiply(a.slice.Arg(0).Shape()[:dim+1]...), sizes.Multiply(a.slice.Results[0].Shape()[:dim+1]...)
}

// noteRows finds how the rows are laid out, once every node has its label.
func (a *axis) noteRows() {
	nodes := a.region.sorted()
	for _, node := range nodes {
		places := a.placesAt(node)
		a.flattens = a.flattens || slices.ContainsFunc(places, func(p place) bool { return p.size() != places[0].size() })
		if a.shifts(node) && node.Operator == ops.Slice {
			a.slice = node
		}
	}
	for _, node := range nodes {
		if !a.flattens || a.isFlat(node) {
			continue
		}
		for _, p := range a.placesAt(node) {
			a.batched[p] = !a.isMade(p.value) && p.dim > 0
		}
	}
}

// hasOneLength checks that all tensors are cut into the same rows.
func (a *axis) hasOneLength() bool {
	nodes := a.region.sorted()
	if slices.ContainsFunc(nodes, func(node *ir.Node) bool {
		return a.shifts(node) && !a.isTheSlice(node) || a.flattens && !a.ignoresBatch(node)
	}) {
		return false
	}
	long, short := a.lengths()
	for _, node := range nodes {
		isOdd := func(p place) bool {
			return a.length(p) != long && a.length(p) != short || a.batched[p] && isProduct(node)
		}
		if slices.ContainsFunc(a.placesAt(node), isOdd) {
			return false
		}
	}
	return a.slice == nil || a.givesZerosWhereSliced()
}

func (a *axis) shifts(node *ir.Node) bool { return a.region.labels[node].Shifted == a.labelOf[node] }

// isTheSlice accepts the slice, one like it, and its inverse, which puts the part among zeros.
func (a *axis) isTheSlice(node *ir.Node) bool {
	if a.slice == nil || len(a.slice.Args()) != 5 || a.slice.Arg(4).Literal != int64(1) {
		return false
	}
	whole, part, bounds := node.Arg(0), node.Results[0], node.Args()[2:]
	if node.Operator == ops.SliceScatter {
		part, bounds = node.Arg(1), node.Args()[3:]
	}
	isAlike := ir.SameShape(whole, a.slice.Arg(0)) && ir.SameShape(part, a.slice.Results[0]) && slices.Equal(bounds, a.slice.Args()[2:])
	return isAlike && (node.Operator == ops.Slice || match.IsNumber(whole, 0))
}

// isFlat is true of a node whose tensors have no batch before their rows.
func (a *axis) isFlat(node *ir.Node) bool {
	hasBatch := func(p place) bool { return p.dim > 0 && !a.isTurned(p) && (p.value.Rank() != 2 || !isProduct(node)) }
	return !slices.ContainsFunc(a.placesAt(node), hasBatch)
}

// ignoresBatch reports whether a node treats the dimensions before the cut one as it does that.
func (a *axis) ignoresBatch(node *ir.Node) bool {
	if a.isFlat(node) || match.Regroups(node) {
		return true
	}
	l, places := a.region.labels[node], a.placesAt(node)
	batch := places[0].value.Shape()[:places[0].dim]
	if slices.ContainsFunc(places, func(p place) bool { return !slices.Equal(p.value.Shape()[:p.dim], batch) }) {
		return false
	}
	if isSummed := !slices.Contains(l.OfResult, a.labelOf[node]); isSummed {
		// A tile mixes the rows of the batch, so the sum must too.
		isKept := func(own labels.Label) bool { return own != labels.Fixed && slices.Contains(l.OfResult, own) }
		return node.Operator == ops.Sum && !slices.ContainsFunc(l.OfOperand[0][:len(batch)], isKept)
	}
	for dim, size := range batch {
		if size != ir.One && (l.OfResult[dim] != labels.Label(dim+1) || l.Shifted == labels.Label(dim+1) || isProduct(node) || match.Permutation(node) != nil) {
			return false
		}
	}
	// An operand that is not cut must be the same for the whole batch.
	afterCut := node.Results[0].Rank() - len(batch) - 1
	return !slices.ContainsFunc(l.Operands, func(operand *ir.Value) bool {
		isCut := slices.ContainsFunc(places, func(p place) bool { return p.value == operand })
		return !isCut && a.region.graph.Sizes.Multiply(operand.Shape()[:max(0, operand.Rank()-afterCut)]...) != ir.One
	})
}
