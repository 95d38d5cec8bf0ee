package product

import (
	"fmt"

	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
	"executorch_go/tensor"
)

// Provider is who computes a product.
type Provider string

// The providers.
const (
	// GEMV reads the weight in place. It is for a few rows, where memory is the limit.
	GEMV Provider = "gemv"
	// GEMM copies a panel of the weight at a time into cache. It is for many rows, where arithmetic is the limit.
	GEMM Provider = "gemm"
	// PairGEMM is that with the processor's instruction for pairs of bfloat16.
	PairGEMM Provider = "pair_gemm"
	// ATen is PyTorch's own kernels.
	ATen Provider = "aten"
	// WidenedATen is ATen in float32, on a block of each factor at a time.
	WidenedATen Provider = "widened_aten"
	// Int8GEMM rounds both factors to int8, a panel at a time. Int8ATen does so for ATen's int8 product.
	Int8GEMM Provider = "int8_gemm"
	Int8ATen Provider = "int8_aten"
)

// Choice says who computes a product of up to FewRows rows, and who one of more.
type Choice struct {
	FewRows int      `json:"few_rows"`
	Few     Provider `json:"few"`
	Many    Provider `json:"many"`
	// Some takes over from Few up to SomeRows, if it is set.
	SomeRows int       `json:"some_rows,omitempty"`
	Some     *Provider `json:"some,omitempty"`
}

// The choices for a caller that lacks one side.
var (
	OnlyATen    = Choice{Few: ATen, Many: ATen}
	WithoutATen = Choice{FewRows: 64, Few: GEMV, Many: GEMM}
)

// For is the provider of some rows.
func (c Choice) For(rows int64) Provider {
	switch {
	case rows <= int64(c.FewRows):
		return c.Few
	case rows <= int64(c.SomeRows):
		return *c.Some
	default:
		return c.Many
	}
}

func (c Choice) String() string {
	if c.Few == c.Many {
		return string(c.Few)
	}
	text := fmt.Sprintf("%s up to %d rows, ", c.Few, c.FewRows)
	if c.Some != nil {
		text += fmt.Sprintf("%s up to %d, ", *c.Some, c.SomeRows)
	}
	return text + "then " + string(c.Many)
}

// Factors is what the choice depends on, beside the processor and the rows.
type Factors struct {
	// DType is that of the arithmetic.
	DType        tensor.DType
	Depth, Width int64
	IsPacked     bool
	// IsWidened means that the weight is stored in 16 bits for a product in float32. ATen would need a copy of it all.
	IsWidened bool
}

const (
	// A narrower weight is mostly edge.
	narrowest = 64
	// A smaller one stays in cache, where ATen does as well.
	uncachedElements = 1 << 20
	fewestRowsForMKL = 192
	// Rounding a weight to int8 costs about as much as multiplying that many rows by it.
	mostUsualRows = 64
	narrowestInt8 = 384
	// A deeper product is the head's gradient. In ATen's long slabs, the label would leave the other words no levels.
	deepestForATen = 24 << 10
	// Under this width, rounding that much of x costs more than int8 gains on a native 16-bit product.
	narrowestDeepInt8 = 1024
)

// Choose is the one table of who computes a product. Its first line that holds decides, and its numbers come from
// benchmarks/products.py.
func Choose(p system.Processor, f Factors) Choice {
	isNative := HasNativeArithmetic(p, f.DType)
	isLarge := f.Depth*f.Width >= uncachedElements
	// MKL, which computes ATen's float32 products, is slow with AMD's AVX-512.
	gemmWins := f.IsWidened || p.IsAMD && p.ISA == system.AVX512
	// On Arm, ATen's float32 is the vendor's own, and Apple's has a matrix unit that NEON cannot reach.
	ours := GEMM
	if p.ISA.IsArm() {
		ours = WidenedATen
	}
	for _, line := range []struct {
		holds   bool
		fewRows int
		few     Provider
		many    Provider
	}{
		{!p.RunsKernels || !vector.Converts(f.DType), 0, ATen, ATen},

		{f.IsPacked && f.DType == tensor.BFloat16 && p.DotsBFloat16(), 16, GEMV, PairGEMM},
		{f.IsPacked && isNative, 16, GEMV, ATen},
		{f.IsPacked, 16, GEMV, ours},

		{min(f.Depth, f.Width) < narrowest, 0, ATen, ATen},

		{isNative && isLarge, 16, GEMV, ATen},
		{isNative, 0, ATen, ATen},
		{f.DType != tensor.Float32, 64, GEMV, ours},

		{isLarge && gemmWins, 64, GEMV, ours},
		{isLarge, 64, GEMV, ATen},
		{gemmWins, 64, ATen, ours},
	} {
		if !line.holds {
			continue
		}
		choice := Choice{FewRows: line.fewRows, Few: line.few, Many: line.many}
		// With AMD's AVX2, MKL needs more rows than a tile of logits has to make up for packing a large weight.
		if p.IsAMD && f.DType == tensor.Float32 && line.few == GEMV && line.many == ATen {
			choice.SomeRows, choice.Some = fewestRowsForMKL, &ours
		}
		return choice
	}
	return OnlyATen
}

// InInt8 changes a choice for a frozen weight, where the user has asked for int8. It also gives Kernel.SlabDepth.
// Few rows gain nothing, since they wait for memory.
func InInt8(p system.Processor, f Factors, usual Choice) (c Choice, slabDepth int) {
	// These are the products for keys and values. They gain least, and their errors reach every later token.
	isNarrowing := f.Width < min(f.Depth, narrowestInt8)
	if !p.GainsFromInt8() || !vector.Converts(f.DType) || min(f.Depth, f.Width) < narrowest || isNarrowing {
		return usual, 0
	}
	c, deepest := Choice{FewRows: mostUsualRows, Few: usual.For(mostUsualRows), Many: Int8GEMM}, deepestSlab
	if usual.For(1) != c.Few {
		c = Choice{FewRows: usual.FewRows, Few: usual.Few, SomeRows: mostUsualRows, Some: &usual.Many, Many: Int8GEMM}
	}
	isNative, isDeep := HasNativeArithmetic(p, f.DType), f.Depth > deepestForATen
	switch {
	case p.NativeInt8 && !isDeep:
		c.Many, deepest = Int8ATen, deepestSlabForATen
	case isNative && isDeep && (p.NativeInt8 || f.Width < narrowestDeepInt8):
		return usual, 0
	}
	slabs := generic.DivideUp(int(f.Depth), deepest)
	return c, generic.RoundUp(generic.DivideUp(int(f.Depth), slabs), vector.Rotated)
}

// HasNativeArithmetic is true where oneDNN multiplies a 16-bit dtype as it is, several times faster than we can.
func HasNativeArithmetic(p system.Processor, dtype tensor.DType) bool {
	return dtype == tensor.BFloat16 && p.NativeBFloat16 || dtype == tensor.Float16 && p.NativeFloat16
}

// Scratch is the memory that the runner needs around ATen, for a product of some sizes. It follows the blocks of
// _engine/kernels/int8.py and widened.py.
func (p Provider) Scratch(rows, depth, width int64) int64 {
	const blockRows, int8PanelBytes, floatBytes = 1024, 8 << 20, 4
	rows = min(rows, blockRows)
	switch p {
	case Int8ATen:
		slabs := int64(generic.DivideUp(int(depth), deepestSlabForATen))
		return rows*depth + min(2*int8PanelBytes, width*(depth+floatBytes*rows*slabs))
	case WidenedATen:
		depth, width = min(depth, blockRows), min(width, blockRows)
		return floatBytes * (rows*depth + depth*width + rows*width)
	default:
		return 0
	}
}
