package system

import (
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/klauspost/cpuid/v2"

	"executorch_go/fault"
)

// ISAVariable names the environment variable that caps the instruction set.
const ISAVariable = "EXECUTORCH_GO_ISA"

// ISA is an instruction set.
type ISA int

// The instruction sets. Portable is plain Go. DotProd and I8MM are NEON with Arm's extensions for int8.
const (
	Portable ISA = iota
	AVX2
	AVX512
	NEON
	DotProd
	I8MM
)

var isaNames = []string{Portable: "portable", AVX2: "avx2", AVX512: "avx512", NEON: "neon", DotProd: "dotprod", I8MM: "i8mm"}

func (isa ISA) String() string { return isaNames[isa] }

// IsArm is false of Portable.
func (isa ISA) IsArm() bool { return isa >= NEON }

// AndBelow lists those that a processor with this one has, from the lowest.
func (isa ISA) AndBelow() []ISA {
	family := []ISA{Portable, AVX2, AVX512}
	if isa.IsArm() {
		family = []ISA{Portable, NEON, DotProd, I8MM}
	}
	return family[:1+slices.Index(family, isa)]
}

// Processor is all that we ask of one.
type Processor struct {
	ISA ISA
	// RunsKernels means that plans should use our kernels. Plain Go is slower than PyTorch, so it runs only on request.
	RunsKernels bool
	// NativeBFloat16 and NativeFloat16 mean that oneDNN multiplies these types without widening them.
	NativeBFloat16, NativeFloat16 bool
	// NativeInt8 means that oneDNN has a matrix unit for it, which our kernels cannot match.
	NativeInt8 bool
	// HasVNNI means AVX-512's instruction that adds four products of bytes.
	HasVNNI bool
	IsAMD   bool
}

// GainsFromInt8 means that its kernels multiply faster in that.
func (p Processor) GainsFromInt8() bool { return p.ISA != Portable && p.ISA != NEON }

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
	if runtime.GOARCH == "arm64" {
		return detectArm(has, runtime.GOOS)
	}
	p := Processor{NativeBFloat16: has(cpuid.AVX512BF16), NativeFloat16: has(cpuid.AMXBF16), IsAMD: cpuid.CPU.IsVendor(cpuid.AMD)}
	if has(cpuid.AVX2, cpuid.FMA3, cpuid.F16C) {
		p.ISA = AVX2
		p.RunsKernels = true
	}
	if p.ISA == AVX2 && has(cpuid.AVX512F, cpuid.AVX512DQ, cpuid.AVX512VL, cpuid.AVX512BW) {
		p.ISA = AVX512
		p.HasVNNI = has(cpuid.AVX512VNNI)
		p.NativeInt8 = has(cpuid.AMXINT8)
	}
	return p
}

// detectArm relies on every 64-bit Arm that Go runs on having NEON.
func detectArm(has func(...cpuid.FeatureID) bool, goos string) Processor {
	// Apple's instructions for bfloat16 are slower than its float32, and only torch's build for Linux has a library that uses them.
	p := Processor{ISA: NEON, RunsKernels: true, NativeBFloat16: goos == "linux" && has(cpuid.BF16) && !cpuid.CPU.IsVendor(cpuid.Apple)}
	switch {
	case has(cpuid.ASIMDDP, cpuid.I8MM):
		p.ISA = I8MM
	case has(cpuid.ASIMDDP):
		p.ISA = DotProd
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
	case limit == Portable, limit != p.ISA && slices.Contains(p.ISA.AndBelow(), limit):
		// The native kinds of arithmetic come only with the highest.
		return Processor{ISA: limit, RunsKernels: true, IsAMD: p.IsAMD}, nil
	default:
		return p, nil
	}
}
