// Package lora finds how a plan applies its low-rank adapters. No file states their scale, but the graph holds it.
package lora

import (
	"slices"

	"executorch_go/plan"
)

// Update is a scaled product with two weights that is added to something. Its numbers are slots of the plan.
type Update struct {
	Factors [2]int
	// Scale is a literal, or a constant with one element.
	Scale int
	// Merged means that the factors multiply each other, and are added to a weight. Otherwise an activation
	// passes through both, and is added to a layer's result.
	Merged bool
	// Stacked is the number of matrices that a merged update changes, as in a mixture of experts.
	Stacked int64
	// Base is the weight of the adapted layer, or plan.NoSlot if that is not plain to see.
	Base int
}

// firstFactor is where a product's two operands begin among its arguments.
var firstFactor = map[string]int{
	"aten::mm.out": 0, "aten::bmm.out": 0, "aten::addmm.out": 1, "aten::linear.out": 0,
	"aten::convolution.out": 0, "aten::embedding.out": 0,
}

// passesOn lists the steps whose result has their first argument's values.
var passesOn = []plan.Kind{plan.Move, plan.Alias, plan.Reshape, plan.Convert, plan.Copy, plan.Dense}

type finder struct {
	slots []plan.Slot
	// sources holds, for each slot that only passes values on, the slot where they arose.
	sources map[int]int
	makers  map[int]plan.Step
}

// Find lists the updates of a plan, in the order of its steps.
func Find(p *plan.Plan) []Update {
	f := finder{slots: p.Slots, sources: map[int]int{}, makers: map[int]plan.Step{}}
	var updates []Update
	for _, step := range slices.Concat(p.Setup, p.Steps) {
		if update, found := f.update(step); found {
			updates = append(updates, update)
		}
		for _, result := range step.Results {
			if slices.Contains(passesOn, step.Kind) {
				f.sources[result] = f.source(step.Args[0])
			} else {
				f.makers[result] = step
			}
		}
	}
	return updates
}

func (f *finder) source(slot int) int {
	if source, passed := f.sources[slot]; passed {
		return source
	}
	return slot
}

func (f *finder) isWeight(slot int) bool {
	return f.slots[slot].Kind == plan.Constant || f.slots[slot].Kind == plan.State
}

func (f *finder) isNumber(slot int) bool {
	switch s := f.slots[slot]; s.Literal.(type) {
	case int64, float64:
		return true
	default:
		return s.Kind == plan.Constant && s.Tensor.Count() == 1
	}
}

// update matches add(base, mul(product, scale)), with the operands of each in any order.
func (f *finder) update(add plan.Step) (Update, bool) {
	if add.Operator != "aten::add.out" || len(add.Args) != 3 || f.slots[add.Args[2]].Literal != int64(1) {
		return Update{}, false
	}
	for side := range 2 {
		product, scale, scaled := f.scaled(f.source(add.Args[side]))
		if !scaled {
			continue
		}
		update, found := f.factors(product)
		if !found {
			continue
		}
		update.Scale = scale
		update.Base = f.baseWeight(f.source(add.Args[1-side]))
		return update, true
	}
	return Update{}, false
}

func (f *finder) scaled(slot int) (value, scale int, found bool) {
	mul := f.makers[slot]
	if mul.Operator != "aten::mul.out" && mul.Operator != "aten::mul.Scalar_out" || len(mul.Args) != 2 {
		return 0, 0, false
	}
	value, scale = f.source(mul.Args[0]), f.source(mul.Args[1])
	if !f.isNumber(scale) {
		value, scale = scale, value
	}
	return value, scale, f.isNumber(scale)
}

func (f *finder) factors(slot int) (Update, bool) {
	weight, other, found := f.product(slot)
	if !found {
		return Update{}, false
	}
	if f.isWeight(other) {
		return Update{Factors: [2]int{other, weight}, Merged: true, Stacked: batchOf(f.makers[slot])}, true
	}
	inner, _, found := f.product(other)
	return Update{Factors: [2]int{inner, weight}, Stacked: 1}, found
}

// product returns the operands of a product with a weight.
func (f *finder) product(slot int) (weight, other int, found bool) {
	step := f.makers[slot]
	first, isProduct := firstFactor[step.Operator]
	if !isProduct || len(step.Args) < first+2 {
		return 0, 0, false
	}
	other, weight = f.source(step.Args[first]), f.source(step.Args[first+1])
	if !f.isWeight(weight) {
		weight, other = other, weight
	}
	return weight, other, f.isWeight(weight)
}

func (f *finder) baseWeight(slot int) int {
	if f.isWeight(slot) {
		return slot
	}
	if weight, _, found := f.product(slot); found {
		return weight
	}
	return plan.NoSlot
}

func batchOf(product plan.Step) int64 {
	if layout := product.Layouts[0]; layout != nil && len(layout.Sizes) == 3 {
		return max(layout.Sizes[0], 1)
	}
	return 1
}
