package fuse

import (
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/tiling"
	"executorch_go/internal/system/generic"
)

// fewestQueries leaves decoding alone, where the kernel would widen every key for one query.
const fewestQueries = 4

// Attention makes one kernel of each attention's forward pass, and one of its backward pass. They share no scores.
func Attention(graph *ir.Graph, tiles tiling.Options) {
	if graph.HasWrites() {
		return
	}
	f := attentionFuser{graph: graph, tiles: tiles, byWeights: map[*ir.Value]*layer{}}
	for node := range graph.Body.Nodes() {
		if len(node.Results) == 1 && callOf(node.Results[0], ops.BMM) == node && f.isPlannable(node.Results[0]) {
			f.classify(node)
		}
	}
	for _, l := range f.layers {
		for _, product := range l.outputs {
			f.fuseForward(l, product)
		}
		f.fuseBackward(l)
	}
	// Only now, since a layer may have been matched with another's result.
	for _, pair := range f.replacements {
		pair[0].ReplaceWith(pair[1])
	}
}

// layer is a softmax of scores, and the products that use its weights.
type layer struct {
	*scores
	weights *ir.Value
	outputs []*ir.Node
	// values are those of the first output, if that comes before the backward pass.
	values matrices
	// backward has the products that give gradients, in order. They agree on the fields below.
	backward                       []*ir.Node
	forQueries, forKeys, forValues *ir.Node
	outputGradient                 matrices
	gradientFactor                 float64
}

type attentionFuser struct {
	graph        *ir.Graph
	byWeights    map[*ir.Value]*layer
	layers       []*layer
	replacements [][2]*ir.Value
	tiles        tiling.Options
	encodedMasks []*encodedMask
}

func (f *attentionFuser) isPlannable(value *ir.Value) bool {
	return value.Rank() >= 3 && f.graph.CanCompute(value.Shape()...)
}

// layerOf returns nil unless the value is the weights of an attention.
func (f *attentionFuser) layerOf(value *ir.Value) *layer {
	softmax := callOf(value, ops.Softmax)
	if softmax == nil || !match.IsLast(softmax.Arg(1), softmax.Arg(0)) {
		return nil
	}
	weights := softmax.Results[0]
	if l, isSeen := f.byWeights[weights]; isSeen {
		return l
	}
	f.byWeights[weights] = nil
	found := scoresOf(softmax.Arg(0), attention.MaxMasks)
	if found == nil || !f.isPlannable(weights) || lastSizes(weights, 2)[0].Bound() < fewestQueries {
		return nil
	}
	if slices.ContainsFunc(found.masks, func(m mask) bool { return !f.graph.CanCompute(m.shape...) }) {
		return nil
	}
	f.byWeights[weights] = &layer{scores: found, weights: weights}
	f.layers = append(f.layers, f.byWeights[weights])
	return f.byWeights[weights]
}

func (f *attentionFuser) classify(product *ir.Node) {
	left, right := matricesOf(product.Arg(0)), matricesOf(product.Arg(1))
	if l := f.layerOf(left.source); l != nil {
		if !left.isTransposed {
			if len(l.outputs) == 0 && len(l.backward) == 0 {
				l.values = right
			}
			l.outputs = append(l.outputs, product)
		} else if l.forValues == nil && l.agrees(right) {
			l.forValues = product
			l.backward = append(l.backward, product)
		}
		return
	}
	if l := f.differentiated(left); l != nil && l.forQueries == nil && right == l.keys {
		l.forQueries = product
		l.backward = append(l.backward, product)
	}
	if l := f.differentiated(right); l != nil && l.forKeys == nil && left == l.queries.transposed() {
		l.forKeys = product
		l.backward = append(l.backward, product)
	}
}

// agrees reports whether a gradient of the output is the one that earlier products had.
func (l *layer) agrees(outputGradient matrices) bool {
	if l.outputGradient.source == nil {
		l.outputGradient = outputGradient
	}
	return l.outputGradient == outputGradient
}

// differentiated returns the layer whose scores have this gradient, or nil.
func (f *attentionFuser) differentiated(factor matrices) *layer {
	if factor.isTransposed || !isFloat(factor.source) {
		return nil
	}
	gradient := scoreGradientOf(factor.source)
	if gradient == nil {
		return nil
	}
	l := f.layerOf(gradient.weights)
	if l == nil || !gradient.follows(l.scores) || gradient.values != l.values || !l.agrees(gradient.output) {
		return nil
	}
	if l.forQueries == nil && l.forKeys == nil {
		l.gradientFactor = gradient.factor
	}
	if l.gradientFactor != gradient.factor {
		return nil
	}
	return l
}

func (l *layer) kernel() *attention.Kernel {
	return &attention.Kernel{
		Scale: kernels.Number(l.scale),
		Cap:   kernels.Number(l.cap),
		Masks: generic.Map(l.masks, func(m mask) attention.Mask { return m.Mask }),
	}
}

func (f *attentionFuser) fuseForward(l *layer, product *ir.Node) {
	operands := []matrices{l.queries, l.keys, matricesOf(product.Arg(1))}
	f.fuse(l, l.kernel(), product, operands, []*ir.Node{product})
}

func (f *attentionFuser) fuseBackward(l *layer) {
	if len(l.backward) == 0 || l.values.source == nil {
		return
	}
	kernel := l.kernel()
	kernel.Queries, kernel.Keys, kernel.Values = l.forQueries != nil, l.forKeys != nil, l.forValues != nil
	kernel.GradientScale = kernels.Number(l.gradientFactor)
	products := slices.DeleteFunc([]*ir.Node{l.forQueries, l.forKeys, l.forValues}, func(n *ir.Node) bool { return n == nil })
	f.fuse(l, kernel, l.backward[0], []matrices{l.queries, l.keys, l.values, l.outputGradient}, products)
}

// fuse adds a kernel in front of a node, with a result for each of some products.
func (f *attentionFuser) fuse(l *layer, kernel *attention.Kernel, next *ir.Node, given []matrices, products []*ir.Node) {
	cursor := f.graph.Before(next)
	var operands, sources []*ir.Value
	for _, m := range given {
		operand := m.source
		if m.isTransposed {
			operand = cursor.Transpose(operand)
		}
		operands, sources = append(operands, operand), append(sources, m.source)
	}
	for number, m := range l.masks {
		if encoded := f.encoded(m); encoded != nil {
			kernel.Masks[number].Edges = encoded.Edges
			operands, sources = append(operands, encoded.edges), append(sources, encoded.sources...)
			continue
		}
		operands, sources = append(operands, cursor.Expand(m.value, m.shape)), append(sources, m.value)
	}
	if !needNothingBut(products, sources) {
		return
	}
	// The graph has the gradient of the keys transposed.
	rowsOf := func(c ir.Cursor, product *ir.Node, value *ir.Value) *ir.Value {
		if product == l.forKeys {
			return c.Transpose(value)
		}
		return value
	}
	heads := l.weights.Shape()[:l.weights.Rank()-2]
	results := generic.Map(products, func(product *ir.Node) Result {
		matrix := lastSizes(product.Results[0], 2)
		if product == l.forKeys {
			slices.Reverse(matrix)
		}
		return Result{DType: product.Results[0].Tensor.DType, Shape: slices.Concat(heads, matrix)}
	})
	node := AddKernel(f.graph, next, attention.Name, kernel, operands, results)

	for _, source := range sources {
		node.Inner.Import(source)
	}
	var outputs []*ir.Value
	for position, product := range products {
		old, fused := product.Results[0], node.Results[position]
		if fused.Rank() == 4 {
			// With the heads inside the positions, joining them again copies nothing.
			fused.Tensor.DimOrder = []int{0, 2, 1, 3}
		}
		plain := copyInto(node.Inner, old, func(value *ir.Value) bool { return value.Tensor != nil })
		atEnd := node.Inner.AtEnd()
		outputs = append(outputs, atEnd.Reshape(rowsOf(atEnd, product, plain), fused.Shape()))
		f.replacements = append(f.replacements, [2]*ir.Value{old, cursor.Reshape(rowsOf(cursor, product, fused), old.Shape())})
	}
	node.Inner.Finish(outputs)
}

// needNothingBut reports whether some nodes need nothing but the sources, constants, and sizes that are there from the start.
func needNothingBut(nodes []*ir.Node, sources []*ir.Value) bool {
	isChecked := map[*ir.Node]bool{}
	var check func(node *ir.Node) bool
	check = func(node *ir.Node) bool {
		isChecked[node] = true
		return !slices.ContainsFunc(node.Args(), func(arg *ir.Value) bool {
			switch {
			case arg.Node == nil || isChecked[arg.Node] || slices.Contains(sources, arg):
				return false
			case arg.Tensor == nil:
				return arg.Node.Instruction != ir.NoInstruction
			default:
				return len(arg.Node.Regions) > 0 || !check(arg.Node)
			}
		})
	}
	return !slices.ContainsFunc(nodes, func(node *ir.Node) bool { return !check(node) })
}
