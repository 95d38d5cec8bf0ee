// Package match describes parts of a graph, from a result back to what it was made of.
//
//	var x, scale *ir.Value
//	scaled := match.Commuting(ops.Mul, match.Bind(&x, match.Any), match.Bind(&scale, match.Number))
//	if scaled(value) { ... }
package match

import (
	"slices"

	"executorch_go/internal/planner/ir"
)

// Pattern reports whether a value fits. What it binds is meaningful only if the whole pattern fits.
type Pattern func(*ir.Value) bool

// Any fits every value.
func Any(*ir.Value) bool { return true }

// Weight fits a constant, a parameter or a buffer.
func Weight(value *ir.Value) bool { return value.Origin == ir.Constant || value.Origin == ir.State }

// Number fits a literal number, and a constant with one element, which is what the exporter makes of most.
func Number(value *ir.Value) bool {
	switch value.Literal.(type) {
	case int64, float64:
		return true
	default:
		return value.Origin == ir.Constant && value.Tensor.Count() == 1
	}
}

// Int fits one literal integer.
func Int(number int64) Pattern {
	return func(value *ir.Value) bool {
		literal, isInt := value.Literal.(int64)
		return isInt && literal == number
	}
}

// Bind stores the value that fits a pattern.
func Bind(target **ir.Value, pattern Pattern) Pattern {
	return func(value *ir.Value) bool {
		*target = value
		return pattern(value)
	}
}

// OneOf tries patterns in order.
func OneOf(patterns ...Pattern) Pattern {
	return func(value *ir.Value) bool {
		return slices.ContainsFunc(patterns, func(pattern Pattern) bool { return pattern(value) })
	}
}

// Call fits the first result of an operator or a view whose arguments fit, one for one.
func Call(operator string, args ...Pattern) Pattern {
	return func(value *ir.Value) bool {
		if value.Origin != ir.Result || value.Node.Operator != operator || value.Node.Results[0] != value {
			return false
		}
		return slices.EqualFunc(args, value.Node.Args(), func(pattern Pattern, arg *ir.Value) bool { return pattern(arg) })
	}
}

// Commuting is Call for an operator whose first two arguments may come in either order.
func Commuting(operator string, first, second Pattern, rest ...Pattern) Pattern {
	inOrder := Call(operator, append([]Pattern{first, second}, rest...)...)
	swapped := Call(operator, append([]Pattern{second, first}, rest...)...)
	return OneOf(inOrder, swapped)
}

// maxRearrangements keeps matching linear in the size of a graph. Real chains are a few nodes long.
const maxRearrangements = 32

// Rearranged fits a value that fits the pattern once views, copies and conversions are looked through.
func Rearranged(pattern Pattern) Pattern {
	return func(value *ir.Value) bool {
		for range maxRearrangements {
			if !isRearranged(value) {
				break
			}
			value = value.Node.Args()[0]
		}
		return pattern(value)
	}
}

func isRearranged(value *ir.Value) bool {
	if value.Origin != ir.Result {
		return false
	}
	kind := value.Node.Kind
	return value.Node.IsView() || kind == ir.Convert || kind == ir.Copy || kind == ir.Dense
}
