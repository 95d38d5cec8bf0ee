package ir

import (
	"math/rand/v2"
	"testing"
)

func inputSizes(a *Algebra) (batch, length Size) {
	batch, length = a.Atom(4), a.Atom(100)
	batch.Symbol.Place, length.Symbol.Place = &Place{Dim: 0}, &Place{Dim: 1}
	return batch, length
}

func TestEqualFormulasAreOneSize(t *testing.T) {
	a := newAlgebra()
	batch, length := inputSizes(a)
	shifted := a.Multiply(batch, a.Subtract(length, One))
	if shifted != a.Subtract(a.Multiply(length, batch), batch) || a.Subtract(a.Add(length, One), One) != length {
		t.Error("equal sizes differ")
	}
	if quotient, isExact := a.Divide(shifted, a.Subtract(length, One)); !isExact || quotient != batch {
		t.Errorf("the quotient is %v, %v", quotient, isExact)
	}
	if _, isExact := a.Divide(shifted, length); isExact {
		t.Error("a remainder was lost")
	}
	if shifted.IsNatural() || shifted.Least() != 0 || a.Subtract(length, batch).Least() >= 0 {
		t.Error("a size that may be negative is taken not to be")
	}
}

func TestRandomFormulasKeepTheirValuesAndBounds(t *testing.T) {
	for seed := range uint64(500) {
		chance, a := rand.New(rand.NewPCG(seed, 0)), newAlgebra()
		batch, length := inputSizes(a)
		sizes, values := []Size{batch, length, {Fixed: 3}}, []int64{1 + chance.Int64N(4), 1 + chance.Int64N(100), 3}
		measure := MeasureFor([][]int64{values[:2]})
		for range 6 {
			left, right := chance.IntN(len(sizes)), chance.IntN(3)
			size, value := a.Add(sizes[left], sizes[right]), values[left]+values[right]
			switch quotient, isExact := a.Divide(sizes[left], sizes[right]); {
			case isExact:
				size, value = quotient, values[left]/values[right]
			case chance.IntN(2) == 0:
				size, value = a.Multiply(sizes[left], sizes[right]), values[left]*values[right]
			}
			if measure(size) != value || size.Bound() < value {
				t.Fatalf("seed %d: %d is measured as %d, with the bound %d", seed, value, measure(size), size.Bound())
			}
			sizes, values = append(sizes, size), append(values, value)
		}
	}
}

func TestAHugeProductDoesNotWrapAround(t *testing.T) {
	a := newAlgebra()
	huge := a.Atom(1 << 40)
	if bound := a.Multiply(huge, huge).Bound(); bound != NoBound {
		t.Errorf("the bound is %d", bound)
	}
}

func TestADifferenceIsNaturalWithinTheBoundsOfInputs(t *testing.T) {
	a := newAlgebra()
	_, length := inputSizes(a)
	unchecked := a.Atom(length.Bound())
	if all := (Size{Fixed: length.Bound()}); !a.Subtract(all, length).IsNatural() || a.Subtract(all, unchecked).IsNatural() {
		t.Error("the bound of an input counts, and no other")
	}
	if a.Subtract(Size{Fixed: length.Bound() - 1}, length).IsNatural() {
		t.Error("a difference that can be -1 is natural")
	}
}
