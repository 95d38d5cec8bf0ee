package plan

import (
	"fmt"
	"math"
	"strings"

	"executorch_go/program"
)

const (
	opRange = "aten::arange"
	// sizeSlack allows a stride, padding or dilation that is larger than a small tensor.
	sizeSlack = 4096
)

var (
	// unsized operators have lists that are strides or shifts, and so may hold any number.
	unsized = set("as_strided_copy as_strided_scatter empty_strided roll")
	// countArguments are single numbers that set the size of a result.
	countArguments = map[string][]int{
		"aten::eye": {0, 1}, "aten::linspace": {2}, "aten::logspace": {2}, "aten::randperm": {0},
		"aten::repeat_interleave": {1}, "aten::_fft_c2r": {3},
	}
)

// checkSizes refuses literal sizes that dwarf every tensor of their instruction, before a kernel allocates
// by them. It returns the limit for sizes that are computed, or 0 if there is none.
func (t *translator) checkSizes(c *call) (int64, error) {
	limit, bounded := int64(sizeSlack), !unsized[c.base] && (strings.HasPrefix(c.base, "aten::") || strings.HasPrefix(c.base, "dim_order_ops::"))
	widen := func(index int) {
		if declared := t.method.Values[index].Tensor; declared != nil {
			bounded = bounded && !declared.Unbounded
			for _, size := range declared.Sizes {
				limit = max(limit, size)
			}
		}
	}
	c.eachRead(t.method, widen)
	for _, index := range c.results {
		widen(index)
	}
	if !bounded {
		return 0, nil
	}

	var err error
	check := func(literal any) {
		number, _ := literal.(float64)
		if whole, isInt := literal.(int64); isInt {
			number = float64(whole)
		}
		if math.Abs(number) > float64(limit) {
			err = fmt.Errorf("size %v is far past the shapes that it declares", literal)
		}
	}
	for _, index := range c.args {
		switch value := t.method.Values[index]; value.Kind {
		case program.KindIntList:
			for _, item := range value.Items {
				check(t.method.Values[item].Literal)
			}
		case program.KindDoubleList:
			scales, _ := value.Literal.([]float64)
			for _, scale := range scales {
				check(scale)
			}
		default:
		}
	}
	for _, position := range countArguments[c.base] {
		if position < len(c.args) {
			check(t.method.Values[c.args[position]].Literal)
		}
	}
	return limit, err
}

// passLimit bounds a loop that jumps back to start. Every loop begins by selecting a row of what it walks.
func (t *translator) passLimit(start int) int64 {
	if start > t.position {
		return 0
	}
	first := t.method.Instructions[start]
	if baseName(first.Operator) == "aten::select_copy" {
		if rows := t.method.Values[first.Args[0]].Tensor; rows != nil && len(rows.Sizes) > 0 {
			if rows.Unbounded {
				return MaxLoopPasses
			}
			return min(max(rows.Sizes[0], 1), MaxLoopPasses)
		}
	}
	return sizeSlack
}
