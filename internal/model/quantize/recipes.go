package quantize

import (
	"math"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/format/packed"
	"executorch_go/tensor"
)

// Algorithm chooses scales and levels. Each is torchao's of that name, down to the order and the rounding of its steps.
// So products here are converted to float32 explicitly, which keeps the compiler from fusing them with a sum.
type Algorithm string

// The algorithms.
const (
	// Affine puts a group's largest magnitude at the end of the range of levels.
	Affine Algorithm = "affine"
	// HQQ starts from nearly that, and then fits the scale to the levels and the levels to the scale, in turns.
	HQQ Algorithm = "hqq_scale_only"
)

// recipe works on one row of weights at a time, and keeps buffers for that.
type recipe interface {
	// chooseScales gives them as setLevels needs them, which may be more exact than they are stored.
	chooseScales(scales, weights []float32)
	setLevels(levels, weights, scales []float32)
}

// grid is the range of the levels.
type grid struct{ lowest, highest float32 }

func gridOf(bits int) grid {
	half := float32(int(1) << (bits - 1))
	return grid{lowest: -half, highest: half - 1}
}

// nearest takes a tie to the even level.
func (g grid) nearest(value float32) float32 {
	switch {
	case value < g.lowest:
		return g.lowest
	case value > g.highest:
		return g.highest
	default:
		// The sum has no bits left for a fraction.
		const rounder = 3 << 22
		return float32(value+rounder) - rounder
	}
}

// largestMagnitude is not finite if any weight is not.
func largestMagnitude(weights []float32) float32 {
	var largest uint32
	for _, weight := range weights {
		largest = max(largest, math.Float32bits(weight)&^(1<<31))
	}
	return math.Float32frombits(largest)
}

func areFinite(values []float32) bool { return largestMagnitude(values) <= math.MaxFloat32 }

// affine computes in the weights' own dtype.
type affine struct {
	packed.Encoding
	grid
	inverses []float32
}

func newAffine(encoding packed.Encoding) *affine {
	return &affine{Encoding: encoding, grid: gridOf(encoding.Bits), inverses: make([]float32, encoding.Groups())}
}

func (a *affine) chooseScales(scales, weights []float32) {
	smallestNormal := float32(0x1p-126)
	if a.DType == tensor.Float16 {
		smallestNormal = 0x1p-14
	}
	for group := range scales {
		scales[group] = max(largestMagnitude(a.GroupIn(weights, group))/((a.highest-a.lowest)/2), smallestNormal)
	}
	numbers.RoundAll(scales, a.DType)
}

func (a *affine) setLevels(levels, weights, scales []float32) {
	for group, scale := range scales {
		a.inverses[group] = 1 / scale
	}
	numbers.RoundAll(a.inverses, a.DType)
	copy(levels, weights)
	a.Scale(levels, a.inverses)
	for column, level := range levels {
		levels[column] = a.nearest(level)
	}
}
