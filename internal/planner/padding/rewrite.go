package padding

import (
	"reflect"
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/kernels/rows"
	"executorch_go/internal/planner/fuse"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/tiling"
	"executorch_go/tensor"
)

const (
	// A model has few kinds of mask. One with a mask of its own in each layer would have to hold them all.
	mostKindsOfLayer = 4
	// A product gathers about gatheredBytes at a time, and at least as many tokens as make up for reading its weight.
	gatheredBytes, fewestGathered = 8 << 20, 512
)

// addLiveTokens adds the kernel that finds them, before the first that skips. It is nil if they cannot be known there.
func (a *analysis) addLiveTokens(skipping []*ir.Node) *ir.Value {
	reach, masks := a.kindsOfLayer()
	next := skipping[0]
	if len(reach.Layers) > mostKindsOfLayer || !a.moveBefore(next, append([]*ir.Value{a.wanted}, masks...)) {
		return nil
	}
	shape := []ir.Size{a.sequences, a.length}
	operands := append([]*ir.Value{a.graph.Before(next).Reshape(a.wanted, shape)}, masks...)
	node := fuse.AddKernel(a.graph, next, attention.ReachName, reach, operands, []fuse.Result{{DType: tensor.Bool, Shape: shape}})
	node.Inner.Finish([]*ir.Value{node.Inner.AtEnd().Full(tensor.Bool, shape, true)})
	return node.Results[0]
}

func (a *analysis) kindsOfLayer() (reach *attention.Reach, masks []*ir.Value) {
	reach = &attention.Reach{}
	var known [][]*ir.Value
	for _, node := range a.nodes {
		call, _ := node.Settings.(kernels.Call)
		kernel, isAttention := call.Kernel.(*attention.Kernel)
		if !isAttention || !a.flowOf(node).canSkip {
			continue
		}
		own := node.Args()[call.Operands-len(kernel.Masks) : call.Operands]
		isKnown := false
		for kind, theirs := range known {
			isKnown = isKnown || slices.Equal(own, theirs) && reflect.DeepEqual(kernel.Masks, reach.Layers[kind])
		}
		if !isKnown {
			known = append(known, own)
			reach.Layers = append(reach.Layers, kernel.Masks)
		}
	}
	return reach, slices.Concat(known...)
}

// moveBefore makes some values before a node, unless they depend on it or on any later kernel.
func (a *analysis) moveBefore(next *ir.Node, values []*ir.Value) bool {
	isNeeded := map[*ir.Node]bool{}
	for _, value := range values {
		isNeeded[value.Node] = true
	}
	var moved []*ir.Node
	for _, node := range slices.Backward(a.nodes[slices.Index(a.nodes, next):]) {
		if !isNeeded[node] {
			continue
		}
		if node.Kind == ir.Kernel && node.Kernel != tiling.EdgesName || !node.IsPure() {
			return false
		}
		moved = append(moved, node)
		for _, arg := range node.Args() {
			isNeeded[arg.Node] = true
		}
	}
	for _, node := range slices.Backward(moved) {
		node.InsertBefore(next)
	}
	return true
}

func (a *analysis) makeSkip(node *ir.Node, live *ir.Value) {
	call, isFused := node.Settings.(kernels.Call)
	if !isFused {
		a.makeProductSkip(node, live)
		return
	}
	switch kernel := call.Kernel.(type) {
	case *rows.Program:
		own := *kernel
		own.RowsPerToken = int(a.rowsPerTokenOf(kernel, slices.Concat(node.Args()[:call.Operands], node.Results)))
		call.Kernel = &own
	case *attention.Kernel:
		own := *kernel
		own.SkipsPadding = true
		call.Kernel = &own
	}
	call.Operands++
	node.Settings = call
	node.PrependArg(live)
}

func (a *analysis) makeProductSkip(node *ir.Node, live *ir.Value) {
	own := product.Kernel{Choice: product.OnlyATen}
	if kernel, isOurs := node.Settings.(*product.Kernel); isOurs {
		own = *kernel
	}
	x, y := a.summedFactors(node)
	own.Skipping = &product.Skipping{Left: node.Op().Product.Left, Sums: x != nil}
	if x == nil {
		x, y = node.Arg(own.Skipping.Left), node.Results[0]
	}
	own.Skipping.TokenBytes = rowBytes(x) + rowBytes(y)
	own.Skipping.TokensAtOnce = max(fewestGathered, gatheredBytes/max(1, own.Skipping.TokenBytes))
	node.Kind, node.Kernel, node.Settings = ir.Kernel, product.Name, &own
	node.AddArg(live)
}

func rowBytes(value *ir.Value) int64 {
	return value.Tensor.Sizes[value.Rank()-1] * value.Tensor.DType.Size()
}
