// Package padding lets kernels skip the tokens that no result depends on, such as padding.
//
// A *gate* is a node that reads only the tokens that a condition wants, such as those with a label. A call widens those
// to the *live* tokens: all that they attend to. This pass works back from the outputs to find the kernels whose results
// are read only at live tokens, or are 0 elsewhere anyway. Any node that it does not know reads all of its arguments.
package padding

import (
	"slices"

	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/tiling"
	"executorch_go/tensor"
)

type analysis struct {
	batch
	graph *ir.Graph
	nodes []*ir.Node
	// wanted is the gates' condition.
	wanted *ir.Value
	// isZero has the values that are 0 at the tokens that are not live, and the sums to which those add 0.
	isZero map[*ir.Value]bool
	// isReadWhole has the values that are needed at those tokens too.
	isReadWhole map[*ir.Value]bool
}

// Skip rewrites a graph whose kernels are fused.
func Skip(graph *ir.Graph) {
	a := analysis{graph: graph, nodes: slices.Collect(graph.Body.Nodes())}
	hasRegions := slices.ContainsFunc(a.nodes, func(node *ir.Node) bool { return len(node.Regions) > 0 })
	if hasRegions || graph.HasWrites() || !a.findBatch() {
		return
	}
	a.findZeros()
	skipping := a.findSkipping()
	if len(skipping) == 0 {
		return
	}
	if live := a.addLiveTokens(skipping); live != nil {
		for _, node := range skipping {
			a.makeSkip(node, live)
		}
	}
}

// findBatch takes the length from attention, and the condition from the last gate of the forward pass.
func (a *analysis) findBatch() bool {
	first := slices.IndexFunc(a.nodes, func(node *ir.Node) bool { return node.Kernel == attention.Name })
	if first < 0 {
		return false
	}
	last := a.graph.LastForward()
	for _, node := range a.nodes {
		if condition := conditionOf(node); condition != nil {
			a.wanted = condition
		}
		if node == last {
			break
		}
	}
	if a.wanted == nil {
		return false
	}
	queries := a.nodes[first].Arg(0).Shape()
	a.batch = batch{sizes: a.graph.Sizes, length: queries[len(queries)-2]}
	sequences, isExact := a.sizes.Divide(a.sizes.Multiply(a.wanted.Shape()...), a.length)
	a.sequences = sequences
	return isExact && a.length.Symbol != nil && a.graph.CanCompute(sequences, a.length)
}

// conditionOf is nil unless a node gives 0 for the rows where some bool is false, whatever those rows hold.
func conditionOf(node *ir.Node) *ir.Value {
	switch {
	case node.Kernel == tiling.Name && node.Settings.(*tiling.Settings).SkipsRows:
		return node.Arg(tiling.WantedArgument)
	case node.Operator == ops.Where && match.IsNumber(node.Arg(2), 0) && isForEachRow(node.Arg(0), node.Results[0]):
		return node.Arg(0)
	default:
		return nil
	}
}

func isForEachRow(condition, of *ir.Value) bool {
	shape := of.Shape()
	if len(shape) < 2 || shape[len(shape)-1] == ir.One {
		return false
	}
	shape[len(shape)-1] = ir.One
	return slices.Equal(condition.Shape(), shape) && condition.Tensor.DType == tensor.Bool
}

func (a *analysis) isGate(node *ir.Node) bool {
	condition := conditionOf(node)
	if condition == nil {
		return false
	}
	return match.Ungrouped(condition) == match.Ungrouped(a.wanted)
}

// findSkipping lists the kernels that may skip, in order.
func (a *analysis) findSkipping() (skipping []*ir.Node) {
	a.isReadWhole = map[*ir.Value]bool{}
	for _, node := range slices.Backward(a.nodes) {
		if node.Kind == ir.List {
			continue
		}
		f := a.flowOf(node)
		isSpared := func(result *ir.Value) bool {
			// A kernel fills in zeros.
			return !a.isReadWhole[result] && !f.sums[result] || a.isZero[result] && f.canSkip
		}
		sparesAll := !slices.ContainsFunc(node.Results, func(result *ir.Value) bool { return !isSpared(result) })
		for _, operand := range f.operands {
			isSpared := f.byToken[operand] && (sparesAll || a.isGate(node))
			a.isReadWhole[operand] = a.isReadWhole[operand] || !isSpared
		}
		if sparesAll && f.canSkip {
			skipping = append(skipping, node)
		}
	}
	slices.Reverse(skipping)
	return skipping
}
