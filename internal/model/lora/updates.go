package lora

import (
	"math"
	"slices"

	"executorch_go/datamap"
	"executorch_go/internal/format/numbers"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

// Usage is what a program's graphs say of its adapter. No file states LoRA's scale, but the graph holds it.
type Usage struct {
	// Updates is keyed by the name of each factor. A pair that is applied in an unusual way has no entry.
	Updates map[string]Update
	// HasUnnamedFactors means that a factor is frozen inside the .pte, where it has no name.
	HasUnnamedFactors bool
}

// Update is a scaled product with two factors that is added to something.
type Update struct {
	// Scale is 0 if the graph's is not a finite number. Rounding is the relative error with which the graph holds it.
	Scale, Rounding float64
	// Merged means that it is a weight's, as under target_parameters, and not a layer's. Then the factors multiply each
	// other, unless they are those of experts. Otherwise an activation passes through both.
	Merged bool
	// Stacked is the number of matrices, each with factors of its own, that a merged update changes.
	Stacked int64
	// Base names the adapted weight, if the file does.
	Base string
	// Parameters has instead, for experts, the names that transformers may give it.
	Parameters []string
}

// Read adds the updates of one graph.
func (u *Usage) Read(graph *ir.Graph, data *datamap.Map) error {
	var scale, outer, inner, base *ir.Value
	var factors [2]*ir.Value
	weight := func(target **ir.Value) match.Pattern { return match.Rearranged(match.Bind(target, match.Weight)) }
	// inner is either the other factor, or the product of an activation with that.
	withOtherFactor := match.Rearranged(match.Bind(&inner, match.OneOf(weight(&factors[0]), product(weight(&factors[0]), match.Any))))
	lowRank := match.Rearranged(match.Bind(&outer, product(weight(&factors[1]), withOtherFactor)))
	number := match.Rearranged(match.Bind(&scale, match.Number))
	scaled := match.Rearranged(match.OneOf(match.Commuting(ops.Mul, lowRank, number), match.Call(ops.MulScalar, lowRank, number)))
	sum := match.Commuting(ops.Add, scaled, match.Bind(&base, match.Any), match.Int(1))

	for node := range graph.Walk() {
		if len(node.Results) != 1 || !sum(node.Results[0]) {
			continue
		}
		update := Update{Merged: match.Weight(inner), Stacked: 1}
		if sizes := outer.Shape(); update.Merged && len(sizes) == 3 {
			update.Stacked = max(sizes[0].Bound(), 1)
		}
		var adapted *ir.Value
		hasBase := match.OneOf(weight(&adapted), match.Rearranged(product(weight(&adapted), match.Any)))(base)
		if hasBase {
			update.Base = adapted.Kept.Name
		}
		if outer.Node.Operator == ops.ExpertProduct && outer.Node.Arg(2).Rank() == 3 && inner.Node != nil {
			update = ofExperts(inner.Node.Arg(0), outer.Node.Arg(2))
		}
		if err := update.readScale(scale, data); err != nil {
			return err
		}
		for _, factor := range factors {
			u.add(factor.Kept.Name, update, hasBase)
		}
	}
	return nil
}

// ofExperts tells the two weights of an expert apart by x, of which all of a token's experts share the first's.
// A checkpoint has other names for them than the model.
func ofExperts(x, factor *ir.Value) Update {
	update := Update{Merged: true, Stacked: max(factor.Tensor.Sizes[0], 1), Parameters: []string{"down_proj"}}
	if x.Rank() == 2 {
		update.Parameters = []string{"gate_up_proj", "up_proj"}
	}
	return update
}

// mayChange is false if a merged update is known to be that of another parameter.
func (u *Update) mayChange(parameter string) bool {
	if u.Parameters != nil {
		return slices.Contains(u.Parameters, parameter)
	}
	return u.Base == "" || isOrEndsWith(unwrapped(u.Base), parameter)
}

func (u *Usage) add(name string, update Update, hasBase bool) {
	if name == "" {
		// Two products in a row are LoRA only if they are added to a third.
		u.HasUnnamedFactors = u.HasUnnamedFactors || hasBase
		return
	}
	if u.Updates == nil {
		u.Updates = map[string]Update{}
	}
	u.Updates[name] = update
}

// product fits a product of any kind, with its factors in either order.
func product(one, other match.Pattern) match.Pattern {
	return func(value *ir.Value) bool {
		node := value.Maker(ir.Operator)
		if node == nil {
			node = value.Maker(ir.Kernel)
		}
		if node == nil {
			return false
		}
		if node.Operator == ops.ExpertProduct {
			return one(node.Arg(2)) && other(node.Arg(0))
		}
		rule := ops.Lookup(node.Operator).Product
		if rule == nil || len(node.Args()) < rule.Left+2 {
			return false
		}
		left, right := node.Args()[rule.Left], node.Args()[rule.Left+1]
		return one(right) && other(left) || one(left) && other(right)
	}
}

func (u *Update) readScale(scale *ir.Value, data *datamap.Map) error {
	u.Rounding = numbers.Epsilon(tensor.Float32)
	switch literal := scale.Literal.(type) {
	case int64:
		u.Scale = float64(literal)
	case float64:
		u.Scale = literal
	default:
		stored, err := scale.Tensor.Locate(data)
		if err != nil {
			return err
		}
		if u.Scale, err = numbers.First(stored, scale.Tensor.DType); err != nil {
			return err
		}
		u.Rounding = max(u.Rounding, numbers.Epsilon(scale.Tensor.DType))
	}
	if math.IsNaN(u.Scale) || math.IsInf(u.Scale, 0) {
		u.Scale = 0
	}
	return nil
}
