package plan

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"executorch_go/program"
)

const (
	opRange = "aten::arange"
	// sizeSlack allows a padding or scale that is larger than a small tensor.
	sizeSlack = 4096
)

var (
	// unsized operators have lists that are strides or shifts, and so may hold any number.
	unsized = set("as_strided_copy as_strided_scatter empty_strided roll")
	// convolutionStride is where the arguments stride, padding, dilation and transposed begin.
	convolutionStride = map[string]int{"aten::convolution": 3, "aten::convolution_backward": 4}
	// countArguments are single numbers that set the size of a result.
	countArguments = map[string][]int{
		"aten::eye": {0, 1}, "aten::linspace": {2}, "aten::logspace": {2}, "aten::randperm": {0},
		"aten::repeat_interleave": {1}, "aten::_fft_c2r": {3},
	}
)

// checkSizes refuses literal sizes that dwarf every tensor of their instruction, before a kernel allocates
// by them. It returns the limit for sizes that are computed, or 0 if there is none.
func (t *translator) checkSizes(c *call) (int64, error) {
	largest, bounded := int64(0), !unsized[c.base] && isATen(c.base)
	widen := func(index int) {
		if declared := t.method.Values[index].Tensor; declared != nil {
			bounded = bounded && !declared.Unbounded
			for _, size := range declared.Sizes {
				largest = max(largest, size)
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

	limit := max(largest, sizeSlack)
	for position, index := range c.args {
		allowed := limit
		if t.method.Values[index].Kind == program.KindInt && !slices.Contains(countArguments[c.base], position) {
			continue
		}
		if stride, isConvolution := convolutionStride[c.base]; isConvolution && stride+3 < len(c.args) &&
			t.method.Values[c.args[stride+3]].Literal == false {
			// Unless it is transposed, only padding enlarges a result, and dilation uses padding up.
			if allowed = math.MaxInt32; position == stride+1 {
				allowed = limit + min(int64(t.magnitude(c.args[stride+2])), math.MaxInt32)*largest
			}
		} else if strings.Contains(c.base, "_pool") && !strings.Contains(c.base, "adaptive") {
			allowed = math.MaxInt32
		}
		if size := t.magnitude(index); size > float64(allowed) {
			return 0, fmt.Errorf("size %v is far past the shapes that it declares", size)
		}
	}
	return limit, nil
}

// magnitude is the largest absolute number in a literal or a list of them.
func (t *translator) magnitude(index int) (largest float64) {
	value := t.method.Values[index]
	switch literal := value.Literal.(type) {
	case int64:
		return math.Abs(float64(literal))
	case []float64:
		for _, number := range literal {
			largest = max(largest, math.Abs(number))
		}
	}
	if value.Kind == program.KindIntList {
		for _, item := range value.Items {
			largest = max(largest, t.magnitude(item))
		}
	}
	return largest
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
