package padding

import (
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/kernels/rows"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/tiling"
)

// findZeros follows the gates' zeros through the backward pass. It takes 0 times anything to be 0.
func (a *analysis) findZeros() {
	a.isZero = map[*ir.Value]bool{}
	for _, node := range a.nodes {
		f := a.flowOf(node)
		isZero := func(operand *ir.Value) bool { return f.byToken[operand] && a.isZero[operand] }
		for position, gives := range a.zerosOf(node, isZero) {
			a.isZero[node.Results[position]] = gives
		}
	}
}

// zerosOf has an entry for each result.
func (a *analysis) zerosOf(node *ir.Node, isZero func(*ir.Value) bool) []bool {
	all := func(gives bool) []bool { return slices.Repeat([]bool{gives}, len(node.Results)) }
	call, _ := node.Settings.(kernels.Call)
	switch kernel := call.Kernel.(type) {
	case *rows.Program:
		ofTensors := make([]bool, len(kernel.Tensors))
		for position, operand := range node.Args()[:call.Operands] {
			ofTensors[position] = isZero(operand)
		}
		kernel.Zeros(ofTensors)
		return ofTensors[call.Operands:]
	case *attention.Kernel:
		// Only queries that are not live see a key that is not.
		return all(kernel.IsBackward() && a.flowOf(node).canSkip)
	}
	if settings, isTiled := node.Settings.(*tiling.Settings); isTiled {
		gives := all(false)
		for position, dim := range settings.Results {
			gives[position] = a.isGate(node) && dim == 0 && a.hasRowPerToken(node.Results[position])
		}
		return gives
	}
	if x, y := a.summedFactors(node); x != nil {
		return all(isZero(x) || isZero(y))
	}
	return all(a.isGate(node) && a.hasRowPerToken(node.Results[0]) || keepsZeros(node, isZero))
}

func keepsZeros(node *ir.Node, isZero func(*ir.Value) bool) bool {
	first, second := node.Arg(0), node.Arg(1)
	areZero := func(terms ...*ir.Value) bool {
		isOther := func(term *ir.Value) bool { return !isZero(term) && !match.IsNumber(term, 0) }
		return slices.ContainsFunc(terms, isZero) && !slices.ContainsFunc(terms, isOther)
	}
	switch node.Operator {
	case ops.Mul:
		return isZero(first) || isZero(second)
	case ops.Add, ops.Sub, ops.SliceScatter:
		return areZero(first, second)
	case ops.Where:
		return areZero(second, node.Arg(2))
	case ops.Cat:
		return areZero(match.Items(first)...)
	}
	return isZero(first) && match.KeepsZeros(node)
}
