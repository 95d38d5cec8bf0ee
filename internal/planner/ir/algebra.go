package ir

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"
)

// Real sizes are far simpler than this. A formula that is not becomes an atom of its own.
const (
	maxTerms  = 8
	maxDegree = 6
	maxFactor = 1 << 31
)

// term is a number times atoms, which are in the order of their numbers.
type term struct {
	factor int64
	atoms  []*Symbol
}

// Algebra calculates with sizes. It gives equal polynomials the same symbol.
type Algebra struct {
	symbols     int
	polynomials map[string]*Symbol
	results     map[calculation]Size
}

type calculation struct {
	operation   string
	left, right Size
}

func newAlgebra() *Algebra {
	return &Algebra{polynomials: map[string]*Symbol{}, results: map[calculation]Size{}}
}

// Atom is a size that equals no other.
func (a *Algebra) Atom(bound int64) Size {
	a.symbols++
	return Size{Symbol: &Symbol{Bound: bound, number: a.symbols}}
}

// Opaque is one atom for every use of an operation on the same sizes. The operation must give what guess does.
func (a *Algebra) Opaque(operation string, left, right Size, guess func(left, right int64) int64) Size {
	return a.remember(calculation{operation: operation, left: left, right: right}, func() Size {
		return a.guessed(left, right, guess)
	})
}

func (a *Algebra) guessed(left, right Size, guess func(left, right int64) int64) Size {
	size := a.Atom(NoBound)
	size.Symbol.Guess = func(measure Measure) int64 { return guess(measure(left), measure(right)) }
	return size
}

func (a *Algebra) remember(key calculation, calculate func() Size) Size {
	if _, known := a.results[key]; !known {
		a.results[key] = calculate()
	}
	return a.results[key]
}

// Add is left + right.
func (a *Algebra) Add(left, right Size) Size {
	return a.remember(calculation{operation: "+", left: left, right: right}, func() Size {
		if sum, isSimple := a.sizeOf(slices.Concat(termsOf(left), termsOf(right))); isSimple {
			return sum
		}
		return a.guessed(left, right, saturatingSum)
	})
}

// Subtract is left - right.
func (a *Algebra) Subtract(left, right Size) Size {
	return a.Add(left, a.Multiply(right, Size{Fixed: -1}))
}

// Multiply is the product of any number of sizes.
func (a *Algebra) Multiply(sizes ...Size) Size {
	product := One
	for _, size := range sizes {
		left := product
		product = a.remember(calculation{operation: "*", left: left, right: size}, func() Size {
			if product, isSimple := a.sizeOf(multiplied(termsOf(left), termsOf(size))); isSimple {
				return product
			}
			return a.guessed(left, size, SaturatingProduct)
		})
	}
	return product
}

// Divide returns a quotient only if no call leaves a remainder.
func (a *Algebra) Divide(dividend, divisor Size) (quotient Size, isExact bool) {
	by := termsOf(divisor)
	rest := termsOf(dividend)
	var found []term
	for len(rest) > 0 {
		if len(by) == 0 || len(found) == maxTerms {
			return Size{}, false
		}
		part, divides := rest[0].over(by[0])
		if !divides {
			return Size{}, false
		}
		found = append(found, part)
		part.factor = -part.factor
		rest = collected(slices.Concat(rest, multiplied([]term{part}, by)))
	}
	return a.sizeOf(found)
}

func (t term) over(divisor term) (quotient term, divides bool) {
	if t.factor%divisor.factor != 0 {
		return term{}, false
	}
	atoms := slices.Clone(t.atoms)
	for _, atom := range divisor.atoms {
		position := slices.Index(atoms, atom)
		if position < 0 {
			return term{}, false
		}
		atoms = slices.Delete(atoms, position, position+1)
	}
	return term{factor: t.factor / divisor.factor, atoms: atoms}, true
}

func termsOf(size Size) []term {
	switch {
	case size.Symbol == nil && size.Fixed == 0:
		return nil
	case size.Symbol == nil:
		return []term{{factor: size.Fixed}}
	case size.Symbol.terms == nil:
		return []term{{factor: 1, atoms: []*Symbol{size.Symbol}}}
	default:
		return size.Symbol.terms
	}
}

func byNumber(a, b *Symbol) int { return cmp.Compare(a.number, b.number) }

func multiplied(left, right []term) (product []term) {
	for _, a := range left {
		for _, b := range right {
			atoms := slices.Concat(a.atoms, b.atoms)
			slices.SortFunc(atoms, byNumber)
			product = append(product, term{factor: SaturatingProduct(a.factor, b.factor), atoms: atoms})
		}
	}
	return product
}

// collected adds up like terms, and puts those of the highest degree first.
func collected(terms []term) (sums []term) {
	slices.SortFunc(terms, func(a, b term) int {
		return cmp.Or(cmp.Compare(len(b.atoms), len(a.atoms)), slices.CompareFunc(a.atoms, b.atoms, byNumber))
	})
	for _, t := range terms {
		if last := len(sums) - 1; last >= 0 && slices.Equal(sums[last].atoms, t.atoms) {
			sums[last].factor = saturatingSum(sums[last].factor, t.factor)
		} else {
			sums = append(sums, t)
		}
	}
	return slices.DeleteFunc(sums, func(t term) bool { return t.factor == 0 })
}

func (a *Algebra) sizeOf(terms []term) (size Size, isSimple bool) {
	terms = collected(terms)
	switch {
	case len(terms) == 0:
		return Size{}, true
	case len(terms[0].atoms) == 0:
		return Size{Fixed: terms[0].factor}, terms[0].factor != NoBound && terms[0].factor != -NoBound
	case len(terms) == 1 && terms[0].factor == 1 && len(terms[0].atoms) == 1:
		return Size{Symbol: terms[0].atoms[0]}, true
	case len(terms) > maxTerms || len(terms[0].atoms) > maxDegree:
		return Size{}, false
	}
	var key []byte
	for _, t := range terms {
		if t.factor > maxFactor || t.factor < -maxFactor {
			return Size{}, false
		}
		key = binary.AppendVarint(key, t.factor)
		for _, atom := range t.atoms {
			key = binary.AppendVarint(key, int64(atom.number))
		}
		key = append(key, 0)
	}
	if a.polynomials[string(key)] == nil {
		raising := slices.DeleteFunc(slices.Clone(terms), func(t term) bool { return t.factor < 0 && len(t.atoms) > 0 })
		bound := evaluate(raising, func(atom *Symbol) int64 { return atom.Bound })
		a.polynomials[string(key)] = &Symbol{Bound: bound, terms: terms}
	}
	return Size{Symbol: a.polynomials[string(key)]}, true
}

func evaluate(terms []term, valueOf func(atom *Symbol) int64) (sum int64) {
	for _, t := range terms {
		product := t.factor
		for _, atom := range t.atoms {
			product = SaturatingProduct(product, valueOf(atom))
		}
		sum = saturatingSum(sum, product)
	}
	return sum
}

// Least is the least that a size is in a call whose inputs are not empty. It is negative if that is not known.
func (s Size) Least() int64 {
	// With 1 more than a natural number in place of each atom, no term may take anything away.
	var shifted []term
	for _, t := range termsOf(s) {
		expanded := []term{{factor: t.factor}}
		for _, atom := range t.atoms {
			if atom.Place == nil {
				return -1
			}
			expanded = multiplied(expanded, []term{{factor: 1, atoms: []*Symbol{atom}}, {factor: 1}})
		}
		shifted = append(shifted, expanded...)
	}
	if slices.ContainsFunc(collected(shifted), func(t term) bool { return t.factor < 0 }) {
		return -1
	}
	return evaluate(termsOf(s), func(*Symbol) int64 { return 1 })
}

// SaturatingProduct gives NoBound, or its negative, for a product that is anywhere near overflowing.
func SaturatingProduct(a, b int64) int64 { return saturated(float64(a)*float64(b), a*b) }

func saturatingSum(a, b int64) int64 { return saturated(float64(a)+float64(b), a+b) }

func saturated(roughly float64, exactly int64) int64 {
	switch {
	case math.Abs(roughly) < 1<<62:
		return exactly
	case roughly > 0:
		return NoBound
	default:
		return -NoBound
	}
}

// IsNatural reports whether a size is sure not to be negative.
func (s Size) IsNatural() bool {
	// It is least where the terms that add are 0, and those that take away are at their bounds. Only inputs keep to those.
	lowering := slices.DeleteFunc(slices.Clone(termsOf(s)), func(t term) bool { return t.factor > 0 && len(t.atoms) > 0 })
	return evaluate(lowering, func(atom *Symbol) int64 {
		if atom.Place == nil {
			return NoBound
		}
		return atom.Bound
	}) >= 0
}
