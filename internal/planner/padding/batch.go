package padding

import (
	"slices"

	"executorch_go/internal/planner/ir"
)

// batch has the sizes by which tokens are found in a shape.
type batch struct {
	sizes             *ir.Algebra
	sequences, length ir.Size
}

// place says which token each element of a tensor belongs to. In row-major order, the sequence changes slowest, and
// the position after every stride elements. Any shape may seem to have a place, so each node must be seen to keep it.
type place struct {
	sequenceDim, positionDim int
	stride                   int64
}

func (b batch) placeOf(value *ir.Value) (p place, isFound bool) {
	shape := value.Shape()
	p.sequenceDim = slices.IndexFunc(shape, func(size ir.Size) bool { return size != ir.One })
	p.stride = 1
	for dim, size := range slices.Backward(shape) {
		p.positionDim = dim
		switch {
		case size.Symbol == nil:
			p.stride *= size.Fixed
		case dim == p.sequenceDim:
			return p, size == b.sizes.Multiply(b.sequences, b.length)
		default:
			_, hasSequences := b.sizes.Divide(shape[p.sequenceDim], b.sequences)
			return p, size == b.length && hasSequences
		}
	}
	return p, false
}

// rowsPerToken is how many rows that follow each other belong to one token. It is 0 if rows are not tokens' own.
func (b batch) rowsPerToken(value *ir.Value) int64 {
	p, isFound := b.placeOf(value)
	if !isFound || p.positionDim == value.Rank()-1 {
		return 0
	}
	return p.stride / max(1, value.Tensor.Sizes[value.Rank()-1])
}

// hasRowPerToken reports whether a value is a matrix of all tokens, whatever its shape.
func (b batch) hasRowPerToken(value *ir.Value) bool {
	return b.rowsPerToken(value) == 1 && b.sizes.Multiply(value.Shape()[:value.Rank()-1]...) == b.sizes.Multiply(b.sequences, b.length)
}
