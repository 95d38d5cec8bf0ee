package passes

import (
	"slices"

	"executorch_go/internal/ir"
)

// These are the rules of relateSizes that need nothing but shapes. Each may change the shape that it is given,
// and returns nil if its arguments make no sense.

func dimensionIn(value *ir.Value, rank int) (dim int, found bool) {
	number, isInt := value.Literal.(int64)
	dim, inRange := dimension(number, rank)
	return dim, isInt && inRange
}

// remainingSize is the one size of a source that is left when some others are taken from it.
func remainingSize(source, others []ir.Size) ir.Size {
	for _, size := range others {
		if size == one {
			continue
		}
		match := slices.Index(source, size)
		if match < 0 {
			return unknown
		}
		source = slices.Delete(source, match, match+1)
	}
	source = slices.DeleteFunc(source, func(size ir.Size) bool { return size == one })
	if len(source) != 1 {
		return unknown
	}
	return source[0]
}

func permuted(source []ir.Size, order *ir.Value) []ir.Size {
	entries, _ := order.Literal.([]int64)
	var shape []ir.Size
	for _, entry := range entries {
		dim, inRange := dimension(entry, len(source))
		if !inRange {
			return nil
		}
		shape = append(shape, source[dim])
	}
	return shape
}

func reduced(source []ir.Size, dims *ir.Value, keep bool) []ir.Size {
	entries, _ := dims.Literal.([]int64)
	if len(entries) == 0 {
		return nil
	}
	isReduced := make([]bool, len(source))
	for _, entry := range entries {
		dim, inRange := dimension(entry, len(source))
		if !inRange {
			return nil
		}
		isReduced[dim] = true
	}
	var shape []ir.Size
	for dim, size := range source {
		if !isReduced[dim] {
			shape = append(shape, size)
		} else if keep {
			shape = append(shape, one)
		}
	}
	return shape
}

func resized(source, along *ir.Value) []ir.Size {
	if list := source.Maker(ir.List); list != nil && len(list.Args()) > 0 {
		source = list.Args()[0]
	}
	shape := source.Shape()
	dim, found := dimensionIn(along, len(shape))
	if !found {
		return nil
	}
	shape[dim] = unknown
	return shape
}

func selected(source []ir.Size, along *ir.Value) []ir.Size {
	dim, found := dimensionIn(along, len(source))
	if !found {
		return nil
	}
	return slices.Delete(source, dim, dim+1)
}

func unsqueezed(source []ir.Size, at *ir.Value) []ir.Size {
	dim, found := dimensionIn(at, len(source)+1)
	if !found {
		return nil
	}
	return slices.Insert(source, dim, one)
}

func multiplied(left, right []ir.Size, transposed bool) []ir.Size {
	if len(left) == 0 || len(right) < 2 {
		return nil
	}
	columns := right[len(right)-1]
	if transposed {
		columns = right[0]
	}
	left[len(left)-1] = columns
	return left
}
