package lower

import (
	"fmt"
	"math"
	"slices"

	"executorch_go/program"
)

// sizeSlack allows a padding or scale that is larger than a small tensor.
const sizeSlack = 4096

// checkSizes refuses literal sizes that dwarf every tensor of their instruction, before a kernel allocates
// by them. It returns the limit for sizes that are computed, or 0 if there is none.
func (b *builder) checkSizes(c *call) (int64, error) {
	largest, isBounded := b.largestDeclaredSize(c)
	if !isBounded || c.op.Sizes.Unlimited {
		return 0, nil
	}
	for position, index := range c.args {
		if b.method.Values[index].Kind == program.KindInt && !slices.Contains(c.op.Sizes.Counts, position) {
			continue
		}
		if size := b.magnitude(index); size > float64(b.allowedSize(c, position, largest)) {
			return 0, fmt.Errorf("size %v is far past the shapes that it declares", size)
		}
	}
	return max(largest, sizeSlack), nil
}

func (b *builder) largestDeclaredSize(c *call) (largest int64, isBounded bool) {
	isBounded = true
	widen := func(index int) {
		if declared := b.declared(index); declared != nil {
			isBounded = isBounded && !declared.Unbounded
			for _, size := range declared.Sizes {
				largest = max(largest, size)
			}
		}
	}
	c.eachRead(b.method, widen)
	for _, index := range c.results {
		widen(index)
	}
	return largest, isBounded
}

func (b *builder) allowedSize(c *call, position int, largest int64) int64 {
	usual := max(largest, sizeSlack)
	if c.op.Sizes.Window {
		return math.MaxInt32
	}
	stride := c.op.Sizes.Stride
	padding, dilation, transposed := stride+1, stride+2, stride+3
	if stride == 0 || transposed >= len(c.args) || b.method.Values[c.args[transposed]].Literal != false {
		return usual
	}
	// Unless a convolution is transposed, only padding enlarges its result, and dilation uses padding up.
	if position != padding {
		return math.MaxInt32
	}
	return usual + int64(min(b.magnitude(c.args[dilation]), math.MaxInt32))*largest
}

// magnitude is the largest absolute number in a literal or a list of them.
func (b *builder) magnitude(index int) (largest float64) {
	value := b.method.Values[index]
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
			largest = max(largest, b.magnitude(item))
		}
	}
	return largest
}
