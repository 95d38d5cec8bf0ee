package diff

import (
	"bytes"
	"math"
	"slices"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/format/packed"
	"executorch_go/loader"
	"executorch_go/tensor"
)

// Movement says how far a tensor's values are from the old ones.
type Movement struct {
	// Relative is the norm of the difference over that of the old values.
	// It is nil if those were all zero, or if a value that differs is not finite.
	Relative *float64 `json:"relative_change"`
	WasZero  bool     `json:"was_zero"`
	// Factor is set if the new values are the old ones times that, up to rounding.
	Factor *float64 `json:"factor"`
	// Differing is so many of the Elements. If Sampled, all figures are those of a few of the tensor's.
	Differing int64 `json:"differing"`
	Elements  int64 `json:"elements"`
	Sampled   bool  `json:"sampled"`
}

// isNotFinite reports whether a value that differs is NaN or infinite, on either side.
func (m *Movement) isNotFinite() bool {
	return m != nil && m.Relative == nil && !m.WasZero && m.Differing > 0
}

// sums is over the pairs of values so far.
type sums struct {
	oldSquares, differenceSquares float64
	// products is of each old value and its difference.
	products     float64
	differing    int64
	elements     int64
	hasNonFinite bool
}

// add takes the parts of some elements. NaN equals NaN.
func (s *sums) add(before, after []float64, parts int) {
	lastDiffering := -1
	for i, old := range before {
		difference := after[i] - old
		isFinite := math.Abs(difference) <= math.MaxFloat64
		if isFinite {
			s.oldSquares += old * old
			s.differenceSquares += difference * difference
			s.products += old * difference
		}
		if old == after[i] || math.IsNaN(old) && math.IsNaN(after[i]) {
			continue
		}
		s.hasNonFinite = s.hasNonFinite || !isFinite
		if element := i >> (parts - 1); element != lastDiffering {
			s.differing++
			lastDiffering = element
		}
	}
	s.elements += int64(len(before) / parts)
}

// movement takes the relative gap between neighbouring numbers.
func (s *sums) movement(epsilon float64) *Movement {
	moved := &Movement{Differing: s.differing, Elements: s.elements, WasZero: s.oldSquares == 0 && s.differenceSquares > 0 && !s.hasNonFinite}
	relative := 0.0
	if s.differenceSquares > 0 {
		relative = math.Sqrt(s.differenceSquares / s.oldSquares)
	}
	if s.hasNonFinite || !(relative <= math.MaxFloat64) {
		return moved
	}
	moved.Relative = &relative

	// With one element, any change would be a factor.
	if growth := s.products / s.oldSquares; s.differing > 1 && math.Abs(growth) > 2*epsilon {
		unexplained := math.Sqrt(max(relative*relative-growth*growth, 0))
		if factor := 1 + growth; unexplained <= epsilon*max(1, math.Abs(factor)) {
			moved.Factor = &factor
		}
	}
	return moved
}

// epsilonOf is never below that of float32, in which a tensor of any dtype may have been scaled.
func epsilonOf(dtypes ...tensor.DType) float64 {
	epsilon := 4 * numbers.Epsilon(tensor.Float32)
	for _, dtype := range dtypes {
		epsilon = max(epsilon, numbers.Epsilon(dtype))
	}
	return epsilon
}

// hasSameShape reports whether two tensors can be compared element by element.
func hasSameShape(before, after *Tensor) bool {
	if before.Layout == nil || after.Layout == nil {
		return before.Layout == after.Layout && before.Size == after.Size
	}
	return slices.Equal(before.Layout.Sizes, after.Layout.Sizes) && numbers.Parts(before.Layout.DType) == numbers.Parts(after.Layout.DType)
}

// measure takes tensors of the same shape. It returns nil if their values are equal, or are not at hand.
func (r *reader) measure(before, after *Tensor) (*Movement, error) {
	switch {
	case after.Data == nil:
		return nil, nil
	case before.Digest != nil:
		return r.estimate(before, after)
	case before.Data == nil:
		return nil, nil
	}
	if same, err := r.areStoredAlike(before, after); same || err != nil {
		return nil, err
	}
	old, err := elementsOf(before)
	if err != nil {
		return nil, err
	}
	now, err := elementsOf(after)
	if err != nil {
		return nil, err
	}

	var total sums
	// Large integers can differ and still be the same float.
	isExact, bytesDiffer := old.dtype == now.dtype && old.dtype.IsIntegral(), false
	_, err = r.sideBySide(old, now, func() bool {
		total.add(r.old.decode(old.dtype), r.new.decode(now.dtype), numbers.Parts(old.dtype))
		bytesDiffer = bytesDiffer || isExact && !bytes.Equal(r.old.stored, r.new.stored)
		return true
	})
	if err != nil || total.differing == 0 && !bytesDiffer {
		return nil, err
	}
	return total.movement(epsilonOf(old.dtype, now.dtype)), nil
}

// areStoredAlike is the quick way to see that tensors are equal, as most are.
func (r *reader) areStoredAlike(before, after *Tensor) (bool, error) {
	if before.Layout != nil && !before.Layout.Equal(*after.Layout) {
		return false, nil
	}
	old, isOldStored := before.Data.(loader.Range)
	now, isNewStored := after.Data.(loader.Range)
	if !isOldStored || !isNewStored {
		return false, nil
	}
	if packed.At(old) != nil && packed.At(now) != nil {
		old, now = packed.At(old).Blob, packed.At(now).Blob
	}
	if old == now {
		return true, nil
	}
	return r.sameBytes(elements{data: old, dtype: tensor.Uint8, count: old.Size}, elements{data: now, dtype: tensor.Uint8, count: now.Size})
}
