package fuse

import (
	"math"
	"slices"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/kernels"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/tiling"
)

// encodedMask is a large mask of two values, which the kernel gets as the edges between them.
type encodedMask struct {
	mask
	edges *ir.Value
	// sources are what the kernel's inner graph computes the mask from.
	sources []*ir.Value
}

// encoded is nil for a mask that the kernel reads whole. Layers that share a mask share its edges.
func (f *attentionFuser) encoded(m mask) *encodedMask {
	for _, known := range f.encodedMasks {
		if known.value == m.value && slices.Equal(known.shape, m.shape) {
			return known
		}
	}
	levels := []float64{0, 1}
	if !m.Selects {
		levels = levelsOf(m.value, maxChain)
	}
	if len(levels) != 2 || !slices.Equal(lastSizes(m.value, 2), m.shape[len(m.shape)-2:]) {
		return nil
	}
	derivation := tiling.DerivationOf(f.graph, m.value, m.value.Rank()-2, f.tiles.Elements)
	if derivation == nil {
		return nil
	}
	// Each row starts at the first level, and the higher is the one that hides nothing.
	if !m.Selects {
		slices.Reverse(levels)
	}
	m.Edges = &[2]kernels.Number{kernels.Number(levels[0]), kernels.Number(levels[1])}
	made := &encodedMask{mask: m, edges: derivation.Edges(levels[0], m.shape, f.tiles), sources: derivation.Sources}
	f.encodedMasks = append(f.encodedMasks, made)
	return made
}

// levelsOf lists, in rising order, the one or two numbers that a value's elements can be. It is nil if that is not known.
func levelsOf(value *ir.Value, depth int) (levels []float64) {
	if number, isKnown := match.NumberIn(value); isKnown && !math.IsNaN(number) {
		return []float64{number}
	}
	if value.Origin != ir.Result || !isFloat(value) || depth == 0 {
		return nil
	}
	var sources []*ir.Value
	switch node := value.Node; {
	case node.Operator == ops.Where && len(node.Args()) == 3:
		sources = node.Args()[1:]
	case node.IsView(), node.Kind == ir.Convert, node.Kind == ir.Copy, node.Kind == ir.Dense:
		sources = node.Args()[:1]
	}
	for _, source := range sources {
		// Halving the depth at each choice bounds the walk.
		own := levelsOf(source, (depth-1)/len(sources))
		if own == nil {
			return nil
		}
		for _, level := range own {
			levels = append(levels, numbers.Round(level, value.Tensor.DType))
		}
	}
	slices.Sort(levels)
	if levels = slices.Compact(levels); len(levels) > 2 {
		return nil
	}
	return levels
}
