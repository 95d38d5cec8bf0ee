package system

import (
	"os"
	"slices"
	"strings"

	"github.com/klauspost/cpuid/v2"

	"executorch_go/fault"
)

// ISAVariable names the environment variable that caps the instruction set.
const ISAVariable = "EXECUTORCH_GO_ISA"

// ISA is an instruction set. A processor that has one has those before it.
type ISA int

// The instruction sets. Portable is plain Go.
const (
	Portable ISA = iota
	AVX2
	AVX512
)

var isaNames = []string{Portable: "portable", AVX2: "avx2", AVX512: "avx512"}

func (isa ISA) String() string { return isaNames[isa] }

// Processor is all that we ask of one.
type Processor struct {
	ISA ISA
	// RunsKernels means that plans should use our kernels. Plain Go is slower than PyTorch, so it runs only on request.
	RunsKernels bool
	// NativeBFloat16 and NativeFloat16 mean that oneDNN multiplies these types without widening them.
	NativeBFloat16, NativeFloat16 bool
	// NativeInt8 means that ATen's int8 product is oneDNN's, with instructions that cannot saturate.
	NativeInt8 bool
	IsAMD      bool
}

// DotsBFloat16 means that its vector instruction for bfloat16 is faster than float32's. Intel's is slower.
func (p Processor) DotsBFloat16() bool { return p.NativeBFloat16 && p.IsAMD }

// ThisProcessor is as ISAVariable caps it. ErrUnknownISA is set if that names no instruction set, and whoever would
// run a kernel must then refuse to.
var ThisProcessor, ErrUnknownISA = detect().capped(os.Getenv(ISAVariable)) //nolint:revive // One call gives both.

// CapISA takes another value for ISAVariable, before any kernel has run.
func CapISA(name string) error {
	ThisProcessor, ErrUnknownISA = detect().capped(name)
	return ErrUnknownISA
}

func detect() Processor {
	has := cpuid.CPU.Supports
	p := Processor{NativeBFloat16: has(cpuid.AVX512BF16), NativeFloat16: has(cpuid.AMXBF16), IsAMD: cpuid.CPU.IsVendor(cpuid.AMD)}
	if has(cpuid.AVX2, cpuid.FMA3, cpuid.F16C) {
		p.ISA = AVX2
		p.RunsKernels = true
	}
	if p.ISA == AVX2 && has(cpuid.AVX512F, cpuid.AVX512DQ, cpuid.AVX512VL, cpuid.AVX512BW) {
		p.ISA = AVX512
		p.NativeInt8 = has(cpuid.AVX512VNNI)
	}
	return p
}

func (p Processor) capped(name string) (Processor, error) {
	if strings.TrimSpace(name) == "" {
		return p, nil
	}
	limit := ISA(slices.Index(isaNames, strings.ToLower(strings.TrimSpace(name))))
	switch {
	case limit < 0:
		return Processor{}, fault.InvalidArgument.Errorf("%s is %s, which is none of %s", ISAVariable, Quote(name), QuoteAll(isaNames))
	case limit == Portable, limit < p.ISA:
		// The native kinds of arithmetic come only with AVX-512.
		return Processor{ISA: limit, RunsKernels: true, IsAMD: p.IsAMD}, nil
	default:
		return p, nil
	}
}
