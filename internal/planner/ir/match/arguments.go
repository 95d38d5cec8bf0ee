package match

import (
	"math"
	"slices"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

// Dimension reads an argument that names a dimension, and counts from the end if it is negative.
func Dimension(value *ir.Value, rank int) (dim int, found bool) {
	number, isInt := value.Literal.(int64)
	dim, inRange := dimension(number, rank)
	return dim, isInt && inRange
}

func dimension(number int64, rank int) (dim int, inRange bool) {
	if number < 0 {
		number += int64(rank)
	}
	return int(number), number >= 0 && number < int64(rank)
}

// Dimensions says which dimensions an argument names, whether it is one or a list. It is nil if that names none.
func Dimensions(value *ir.Value, rank int) []bool {
	entries, _ := value.Literal.([]int64)
	if single, isInt := value.Literal.(int64); isInt {
		entries = []int64{single}
	}
	if len(entries) == 0 {
		return nil
	}
	isNamed := make([]bool, rank)
	for _, entry := range entries {
		dim, inRange := dimension(entry, rank)
		if !inRange {
			return nil
		}
		isNamed[dim] = true
	}
	return isNamed
}

// IsLast reports whether an argument names the last dimension of a tensor, and no other.
func IsLast(value, of *ir.Value) bool {
	isNamed := Dimensions(value, of.Rank())
	return isNamed != nil && slices.Index(isNamed, true) == of.Rank()-1
}

// Items returns the members of a list that a node makes.
func Items(list *ir.Value) []*ir.Value {
	if node := list.Maker(ir.List); node != nil {
		return node.Args()
	}
	return nil
}

// Permutation returns a copy of a permutation's order, with no negative entry. It is nil for any other node.
func Permutation(node *ir.Node) []int64 {
	if node == nil || node.Operator != ops.Permute || node.Spread || len(node.Args()) != 2 {
		return nil
	}
	literal, _ := node.Args()[1].Literal.([]int64)
	if literal == nil || len(literal) != node.Results[0].Rank() || len(literal) != node.Args()[0].Rank() {
		return nil
	}
	order := make([]int64, 0, len(literal))
	for _, entry := range literal {
		dim, inRange := dimension(entry, len(literal))
		if !inRange || slices.Contains(order, int64(dim)) {
			return nil
		}
		order = append(order, int64(dim))
	}
	return order
}

// Transposed returns the tensor of which a value exchanges only the last two dimensions, or nil.
func Transposed(value *ir.Value) *ir.Value {
	order := Permutation(value.Maker(ir.Alias))
	if len(order) < 2 {
		return nil
	}
	slices.Reverse(order[len(order)-2:])
	if !slices.IsSorted(order) {
		return nil
	}
	return value.Node.Arg(0)
}

// Regroups reports whether a node only gives its first argument another shape, with the elements in the same order.
func Regroups(node *ir.Node) bool {
	isView := node.Kind == ir.Reshape || node.Kind == ir.Alias && ops.Lookup(node.Operator).Form == ops.Regroup
	return isView && len(node.Results) == 1 && node.Arg(0).Tensor != nil && node.Results[0].Tensor != nil
}

// Regrouped returns the tensor that a value regroups, or nil.
func Regrouped(value *ir.Value) *ir.Value {
	if value.Origin == ir.Result && Regroups(value.Node) {
		return value.Node.Arg(0)
	}
	return nil
}

// Ungrouped follows Regrouped back as far as it goes.
func Ungrouped(value *ir.Value) *ir.Value {
	for Regrouped(value) != nil {
		value = Regrouped(value)
	}
	return value
}

// KeepsZeros reports whether a node gives zeros for a first argument of zeros, and any finite others.
func KeepsZeros(node *ir.Node) bool {
	switch node.Operator {
	case ops.MM, ops.MulScalar, ops.Div, ops.DivScalar, ops.Neg, ops.Sum:
		return true
	}
	isPackedProduct := node.Op().Product != nil && node.Op().Product.Packed
	return isPackedProduct || len(node.Results) > 0 && isRearranged(node.Results[0])
}

// IsWeight reports whether a value is a constant, a parameter or a buffer, perhaps rearranged.
func IsWeight(value *ir.Value) bool {
	return Rearranged(func(source *ir.Value) bool { return Weight(source.Outermost()) || isImportedWeight(source) })(value)
}

func isImportedWeight(value *ir.Value) bool {
	return value.Outermost() != value && IsWeight(value.Outermost())
}

// NumberIn returns the number that a value is, or that all its elements are in every call.
func NumberIn(value *ir.Value) (number float64, isKnown bool) {
	return numberIn(value, maxRearrangements)
}

// IsNumber reports whether NumberIn gives a certain number.
func IsNumber(value *ir.Value, wanted float64) bool {
	number, isKnown := NumberIn(value)
	return isKnown && number == wanted
}

func numberIn(value *ir.Value, depth int) (number float64, isKnown bool) {
	value = value.Outermost()
	switch literal := value.Literal.(type) {
	case int64:
		return float64(literal), true
	case float64:
		return literal, true
	}
	if value.Origin == ir.Constant {
		return storedNumber(value)
	}
	if value.Origin != ir.Result || value.Tensor == nil || depth == 0 {
		return 0, false
	}
	switch node := value.Node; {
	case node.Operator == ops.Full:
		number, isKnown = numberIn(node.Arg(1), depth-1)
	case node.Operator == ops.ScalarTensor, isRearranged(value):
		number, isKnown = numberIn(node.Arg(0), depth-1)
	}
	if dtype := value.Tensor.DType; dtype != tensor.Int64 || number != math.Trunc(number) {
		return numbers.Round(number, dtype), isKnown && numbers.Epsilon(dtype) > 0
	}
	return number, isKnown
}

// storedNumber reads what the exporter makes of a number in the model's code. A constant with a name may be replaced.
func storedNumber(constant *ir.Value) (number float64, isKnown bool) {
	declared := constant.Tensor
	if declared.Count() != 1 || declared.Name != "" || declared.Stored.Source == nil || constant.Kept.Varies {
		return 0, false
	}
	number, err := numbers.First(declared.Stored, declared.DType)
	return number, err == nil && !math.IsNaN(number)
}
