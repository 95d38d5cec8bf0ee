package ir

import (
	"math"
	"slices"

	"executorch_go/program"
)

// NoBound is the bound of a size that may be any number.
const NoBound = math.MaxInt64

// Symbol stands for a size that is known only during a call. Within one call, or one pass of a loop,
// it is the same number wherever it appears. It is a sum of products of other symbols, or else an atom.
type Symbol struct {
	Bound int64
	// Place is set for an atom that is a size of one of the method's inputs.
	Place *Place
	// Guess estimates any other atom, for planning memory. Without one, it is taken to be at its bound.
	Guess func(Measure) int64

	number int
	terms  []term
}

// Place is one dimension of one input.
type Place struct{ Input, Dim int }

// Size is the length of one dimension: a symbol, or else a fixed number. Sizes that are == are the same length.
type Size struct {
	Symbol *Symbol
	Fixed  int64
}

// One is the size that broadcasts.
var One = Size{Fixed: 1}

// Bound is the most that the size can be.
func (s Size) Bound() int64 {
	if s.Symbol != nil {
		return s.Symbol.Bound
	}
	return s.Fixed
}

// Measure gives the sizes of one call.
type Measure func(Size) int64

// MeasureFor takes the shapes of a method's inputs.
func MeasureFor(inputs [][]int64) Measure {
	known := map[*Symbol]int64{}
	var measure Measure
	measure = func(size Size) int64 {
		symbol := size.Symbol
		if symbol == nil {
			return size.Fixed
		}
		if _, isKnown := known[symbol]; !isKnown {
			known[symbol] = max(0, symbol.measure(inputs, measure))
		}
		return known[symbol]
	}
	return measure
}

func (s *Symbol) measure(inputs [][]int64, measure Measure) int64 {
	switch {
	case s.terms != nil:
		return evaluate(s.terms, func(atom *Symbol) int64 { return measure(Size{Symbol: atom}) })
	case s.Place != nil && s.Place.Input < len(inputs) && s.Place.Dim < len(inputs[s.Place.Input]):
		return inputs[s.Place.Input][s.Place.Dim]
	case s.Guess != nil:
		return s.Guess(measure)
	case s.Bound == NoBound:
		return 1
	default:
		return s.Bound
	}
}

// unrelatedSizes is all that a file says of a dynamic tensor. It does not even say which sizes vary.
func (a *Algebra) unrelatedSizes(declared *program.Tensor) []Size {
	shape := make([]Size, len(declared.Sizes))
	for dim, bound := range declared.Sizes {
		if declared.Unbounded {
			bound = NoBound
		}
		shape[dim] = a.Atom(bound)
	}
	return shape
}

// IsDynamic reports whether the value is a tensor whose shape may differ between calls.
func (v *Value) IsDynamic() bool { return v.Tensor != nil && v.Tensor.Dynamic }

// Shape returns a tensor's sizes in a new slice. It is nil for any other value.
func (v *Value) Shape() []Size {
	if v.Tensor == nil || v.Tensor.Dynamic {
		return slices.Clone(v.dynamicShape)
	}
	shape := make([]Size, len(v.Tensor.Sizes))
	for dim, size := range v.Tensor.Sizes {
		shape[dim].Fixed = size
	}
	return shape
}

// Rank is a tensor's number of dimensions, and 0 for any other value.
func (v *Value) Rank() int {
	if v.Tensor == nil {
		return 0
	}
	return len(v.Tensor.Sizes)
}

// SetSize records what one size of a dynamic tensor is known to be.
func (v *Value) SetSize(dim int, size Size) {
	// A call is checked only against the bounds of its inputs, so passes may rely on those.
	if symbol := size.Symbol; symbol != nil && symbol.Place == nil && symbol.terms == nil {
		symbol.Bound = min(symbol.Bound, v.dynamicShape[dim].Bound())
	}
	v.dynamicShape[dim] = size
}

// AsSize returns what an integer is known to be.
func (v *Value) AsSize() (size Size, isKnown bool) {
	if literal, isInt := v.Literal.(int64); isInt {
		return Size{Fixed: literal}, true
	}
	if v.size == nil {
		return Size{}, false
	}
	return *v.size, true
}

// SetAsSize records what an integer is.
func (v *Value) SetAsSize(size Size) { v.size = &size }

// SameShape reports whether two values are tensors that have equal sizes in every call.
func SameShape(a, b *Value) bool {
	return a.Tensor != nil && b.Tensor != nil && slices.Equal(a.Shape(), b.Shape())
}

// IsUnexplained is true of an atom of which only a bound is known.
func (s *Symbol) IsUnexplained() bool { return s.Place == nil && s.Guess == nil && s.terms == nil }
