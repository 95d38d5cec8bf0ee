package tiling

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
)

const (
	// Fewer rows would make a product read its other factor too often.
	fewestRows, fewestRowsOnWeight = 32, 128
	// A tile that multiplies by a weight has this many times the elements, and up to mostRowsOnWeight rows.
	elementsOnWeight, mostRowsOnWeight = 8, 512
)

// builder makes the kernel of one region.
type builder struct {
	*axis
	*draft
	// outside is in front of the kernel.
	outside ir.Cursor
	options Options
}

// build adds a region's kernel, and returns each output with what replaces it.
func (s *swollen) build(r *region, a *axis, options Options) (replacements [][2]*ir.Value) {
	_, length := a.lengths()
	cut := place{value: a.largest, dim: a.dimOf[a.largest]}
	rowSize, isExact := s.graph.Sizes.Divide(s.graph.Sizes.Multiply(a.largest.Shape()...), a.length(cut))
	if !isExact || !a.cutsAnArgument() {
		return nil
	}
	wanted := a.wantedRows()
	b := builder{axis: a, options: options}
	b.draft = newDraft(s.graph, r.next, a.settingsFor(options, length), extent{length: length, rowSize: rowSize})
	b.outside = s.graph.Before(b.kernel)
	if wanted != nil && options.ReadsOnHost {
		b.kernel.SetArg(WantedArgument, wanted)
		b.settings.SkipsRows = true
	}

	made := map[*ir.Value]*ir.Value{}
	for _, node := range r.sorted() {
		b.copy(node, made)
	}
	var outputs []*ir.Value
	for _, output := range r.outputs {
		outputs = append(outputs, made[output])
		replacements = append(replacements, [2]*ir.Value{output, b.addResult(output)})
	}
	b.inner.Finish(outputs)
	return replacements
}

// cutsAnArgument reports whether the runner can tell how many rows there are.
func (a *axis) cutsAnArgument() bool {
	return slices.ContainsFunc(a.region.sorted(), func(node *ir.Node) bool {
		return slices.ContainsFunc(a.placesAt(node), func(p place) bool { return !a.region.has[p.value.Node] })
	})
}

func (a *axis) settingsFor(options Options, length ir.Size) *Settings {
	settings := &Settings{Elements: options.Elements, FewestRows: fewestRows, MostRows: max(1, length.Bound())}
	if _, readsWeight := a.region.swelling(a.largest.Node); readsWeight && isProduct(a.largest.Node) {
		settings.Elements *= elementsOnWeight
		settings.FewestRows = fewestRowsOnWeight
		// Beyond some rows for each that the weight has, reading it is no longer the cost.
		depth := count(a.largest.Node.Arg(a.largest.Node.Op().Product.Left)) / max(1, length.Bound())
		settings.MostRows = min(max(2*depth, fewestRowsOnWeight), mostRowsOnWeight)
	}
	// A short dimension, such as that of the heads, must still be cut.
	const fewestTiles = 8
	settings.FewestRows = max(1, min(settings.FewestRows, length.Bound()/fewestTiles))
	return settings
}

// resized is a cut tensor's shape with other sizes in place of its rows, and 1 for each dimension of a batch.
func (b *builder) resized(p place, sizes ...ir.Size) []ir.Size {
	shape := p.value.Shape()
	for dim := 0; dim < p.dim && b.length(p) != p.size(); dim++ {
		shape[dim] = ir.One
	}
	return slices.Replace(shape, p.dim, p.dim+1, sizes...)
}

// argument gives an operand from outside, cut in a dimension or whole.
func (b *builder) argument(p place) *ir.Value {
	if p.dim == Whole {
		return b.inner.Import(p.value)
	}
	if _, short := b.lengths(); b.parts[p] == nil && !b.flattens && p.size() == short {
		if mask := DerivationOf(b.region.graph, p.value, p.dim, b.options.Elements); mask != nil {
			return b.derive(mask, p)
		}
	}
	if b.parts[p] == nil {
		b.parts[p] = b.addPart(place{value: b.shortened(p), dim: p.dim})
	}
	return b.parts[p]
}

func (b *builder) copy(node *ir.Node, made map[*ir.Value]*ir.Value) {
	l := b.region.labels[node]
	// The operands are in the order of the arguments.
	position := -1
	operand := func(value *ir.Value) *ir.Value {
		if value.Tensor == nil {
			return b.inner.Import(value)
		}
		position++
		if b.isMade(value) {
			return made[value]
		}
		return b.argument(place{value: value, dim: slices.Index(l.OfOperand[position], b.labelOf[node])})
	}
	var args []*ir.Value
	for _, arg := range node.Args() {
		if !isListOfTensors(arg) {
			args = append(args, operand(arg))
			continue
		}
		var items []*ir.Value
		for _, item := range match.Items(arg) {
			items = append(items, operand(item))
		}
		list := b.inner.Twin(arg.Node, items)
		b.inner.Body.Append(list)
		args = append(args, list.Results[0])
	}
	if b.shifts(node) {
		// The tile has just the part: the only operand of a slice, and the last of its inverse.
		made[node.Results[0]] = args[len(l.Operands)-1]
		return
	}

	twin := b.inner.Twin(node, args)
	for position, result := range node.Results {
		made[result] = twin.Results[position]
		if dim, isCut := b.dimOf[result]; isCut {
			made[result].SetType(result.Tensor.DType, b.resized(place{value: result, dim: dim}, b.rows))
		}
	}
	b.restateShape(twin)
	b.inner.Body.Append(twin)
}

// addResult returns what stands for an output outside.
func (b *builder) addResult(output *ir.Value) *ir.Value {
	graph, dtype := b.region.graph, output.Tensor.DType
	dim, isCut := b.dimOf[output]
	if !isCut {
		b.settings.Results = append(b.settings.Results, Summed)
		return graph.AddTensor(b.kernel, dtype, output.Shape())
	}
	b.settings.Results = append(b.settings.Results, dim)
	p := place{value: output, dim: dim}
	_, short := b.lengths()
	result := graph.AddTensor(b.kernel, dtype, b.resized(p, short))
	after := graph.Before(b.region.next)
	if b.length(p) == short {
		return after.Reshape(result, output.Shape())
	}
	whole, part, bounds := b.sliceOf(p)
	args := append([]*ir.Value{after.Full(dtype, whole, int64(0)), after.Reshape(result, part)}, bounds...)
	return after.Reshape(after.Add(ir.Operator, ops.SliceScatter, dtype, whole, args...), output.Shape())
}

// shortened leaves out of an argument the rows that the region's slice does.
func (b *builder) shortened(p place) *ir.Value {
	_, short := b.lengths()
	if b.length(p) == short {
		return b.outside.Reshape(p.value, b.resized(p, short))
	}
	whole, part, bounds := b.sliceOf(p)
	args := append([]*ir.Value{b.outside.Reshape(p.value, whole)}, bounds...)
	return b.outside.Reshape(b.outside.Add(ir.Alias, ops.Slice, p.value.Tensor.DType, part, args...), b.resized(p, short))
}

// sliceOf gives the shapes that a tensor has before and after the region's slice, and the arguments for that.
func (b *builder) sliceOf(p place) (whole, part []ir.Size, bounds []*ir.Value) {
	graph, dim := b.region.graph, b.dimOf[b.slice.Results[0]]
	batch := graph.Sizes.Multiply(b.slice.Arg(0).Shape()[:dim]...)
	whole = b.resized(p, batch, b.slice.Arg(0).Shape()[dim])
	part = b.resized(p, batch, b.slice.Results[0].Shape()[dim])
	return whole, part, append([]*ir.Value{graph.Literal(int64(p.dim + 1))}, b.slice.Args()[2:]...)
}
