package tiling

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

// This file finds the rows that need no work, since all that the region gives for them is 0 or is thrown away.
// It takes 0 times anything to be 0, so a NaN in such a row goes unnoticed.

// zeros says which of a region's values are 0 in the rows where some sources are.
func (a *axis) zeros(isSource func(*ir.Value) bool) map[*ir.Value]bool {
	found := map[*ir.Value]bool{}
	isZero := func(value *ir.Value) bool { return found[value] || isSource(value) }
	for _, node := range a.region.sorted() {
		result, first, second := node.Results[0], node.Arg(0), node.Arg(1)
		switch node.Operator {
		case ops.Mul, ops.MM, ops.BMM:
			found[result] = isZero(first) || isZero(second)
		case ops.Add, ops.Sub:
			found[result] = isZero(first) && isZero(second)
		case ops.SliceScatter:
			found[result] = isSource(result) || isZero(second) && match.IsNumber(first, 0)
		default:
			found[result] = isZero(first) && match.KeepsZeros(node)
		}
	}
	return found
}

func (a *axis) givesZerosWhereSliced() bool {
	isZero := a.zeros(func(value *ir.Value) bool {
		return a.isMade(value) && value.Node.Operator == ops.SliceScatter && a.shifts(value.Node)
	})
	_, short := a.lengths()
	return !slices.ContainsFunc(a.region.outputs, func(output *ir.Value) bool {
		return !isZero[output] && a.length(a.placesAt(output.Node)[0]) != short
	})
}

// wantedRows returns a bool for each row, such as whether its label is not ignored. It is nil if all may be wanted.
func (a *axis) wantedRows() *ir.Value {
	var wanted *ir.Value
	for _, output := range a.region.outputs {
		if wanted = a.maskOver(output); wanted != nil {
			break
		}
	}
	if wanted == nil {
		return nil
	}
	isZero := a.zeros(func(value *ir.Value) bool {
		return !a.isMade(value) && a.hasOnePerRow(value) && a.isCutEverywhere(value) && isSameCondition(conditionOf(match.Ungrouped(value)), wanted)
	})
	needsAll := func(output *ir.Value) bool { return !isZero[output] && !isSameCondition(a.maskOver(output), wanted) }
	if slices.ContainsFunc(a.region.outputs, needsAll) || !a.region.moveBefore(a.region.next, wanted) {
		return nil
	}
	return wanted
}

func (a *axis) hasOnePerRow(value *ir.Value) bool {
	_, short := a.lengths()
	return value.Tensor != nil && a.region.graph.Sizes.Multiply(value.Shape()...) == short
}

// isCutEverywhere tells a number for each row from one for each column of a square.
func (a *axis) isCutEverywhere(value *ir.Value) bool {
	return !slices.ContainsFunc(readersOf(value), func(reader *ir.Node) bool {
		return a.region.has[reader] && !slices.ContainsFunc(a.placesAt(reader), func(p place) bool { return p.value == value })
	})
}

// maskOver returns the condition if an output has a number for each row, and is only ever read under that.
func (a *axis) maskOver(output *ir.Value) *ir.Value {
	if _, isCut := a.dimOf[output]; !isCut {
		return nil
	}
	value := output
	for range maxReach {
		if !a.hasOnePerRow(value) || len(value.Uses()) != 1 {
			return nil
		}
		use := value.Uses()[0]
		switch node := use.Node; {
		case len(node.Results) != 1:
			return nil
		case node.Operator == ops.Where && use.Position == 1 && a.hasOnePerRow(node.Results[0]):
			return conditionOf(node.Results[0])
		case match.Regroups(node), node.Kind == ir.Convert, node.Operator == ops.Neg, node.Operator == ops.Mul:
			value = node.Results[0]
		default:
			return nil
		}
	}
	return nil
}

// conditionOf returns where a value is not replaced by 0, or nil.
func conditionOf(value *ir.Value) *ir.Value {
	var condition *ir.Value
	isZero := func(value *ir.Value) bool { return match.IsNumber(value, 0) }
	isMasked := match.Call(ops.Where, match.Bind(&condition, match.Any), match.Any, isZero)
	if !isMasked(value) || !ir.SameShape(condition, value) || condition.Tensor.DType != tensor.Bool {
		return nil
	}
	return condition
}

// isSameCondition sees through the comparison that the graph repeats for each use.
func isSameCondition(a, b *ir.Value) bool {
	if a == nil || b == nil {
		return false
	}
	a, b = match.Ungrouped(a), match.Ungrouped(b)
	var labels, ignored *ir.Value
	const differs = "aten::ne.Scalar_out"
	hasSameLabels := func(other *ir.Value) bool { return match.Ungrouped(other) == match.Ungrouped(labels) }
	return a == b || match.Call(differs, match.Bind(&labels, match.Any), match.Bind(&ignored, match.Any))(a) &&
		match.Call(differs, hasSameLabels, func(other *ir.Value) bool { return other == ignored })(b)
}
