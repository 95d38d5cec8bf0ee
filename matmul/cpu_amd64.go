package matmul

import (
	"sync"

	"golang.org/x/sys/cpu"

	"executorch_go/tensor"
)

//go:generate go run ./internal/generate -out tiles_amd64.s -stubs tiles_amd64.go -pkg matmul

// supported lists the instruction sets that this processor has, best first.
func supported() (sets []*instructionSet) {
	if cpu.X86.HasAVX512F && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL {
		sets = append(sets, &avx512)
	}
	// Every processor with AVX2 and FMA also has F16C.
	if cpu.X86.HasAVX2 && cpu.X86.HasFMA {
		sets = append(sets, &avx2)
	}
	return sets
}

var thisProcessor = sync.OnceValue(func() processor {
	const amd = 0x68747541 // "Auth", from "AuthenticAMD"
	return processor{
		kernels: active != nil, beatsMKL: active == &avx512 && vendor() == amd,
		nativeBFloat16: cpu.X86.HasAVX512BF16, nativeFloat16: cpu.X86.HasAMXBF16,
	}
})

var (
	avx2 = instructionSet{
		name: "AVX2", lanes: 8,
		dot: map[tensor.DType][]tileKernel{
			tensor.Float32:  {dotAVX2F32Rows1, dotAVX2F32Rows2, dotAVX2F32Rows3},
			tensor.Float16:  {dotAVX2F16Rows1, dotAVX2F16Rows2, dotAVX2F16Rows3},
			tensor.BFloat16: {dotAVX2BF16Rows1, dotAVX2BF16Rows2, dotAVX2BF16Rows3},
		},
		sweep: map[tensor.DType][]tileKernel{
			tensor.Float32:  {sweepAVX2F32Rows1, sweepAVX2F32Rows2, sweepAVX2F32Rows3},
			tensor.Float16:  {sweepAVX2F16Rows1, sweepAVX2F16Rows2, sweepAVX2F16Rows3},
			tensor.BFloat16: {sweepAVX2BF16Rows1, sweepAVX2BF16Rows2, sweepAVX2BF16Rows3},
		},
	}
	avx512 = instructionSet{
		name: "AVX512", lanes: 16,
		dot: map[tensor.DType][]tileKernel{
			tensor.Float32:  {dotAVX512F32Rows1, dotAVX512F32Rows2, dotAVX512F32Rows3, dotAVX512F32Rows4, dotAVX512F32Rows5, dotAVX512F32Rows6},
			tensor.Float16:  {dotAVX512F16Rows1, dotAVX512F16Rows2, dotAVX512F16Rows3, dotAVX512F16Rows4, dotAVX512F16Rows5, dotAVX512F16Rows6},
			tensor.BFloat16: {dotAVX512BF16Rows1, dotAVX512BF16Rows2, dotAVX512BF16Rows3, dotAVX512BF16Rows4, dotAVX512BF16Rows5, dotAVX512BF16Rows6},
		},
		sweep: map[tensor.DType][]tileKernel{
			tensor.Float32:  {sweepAVX512F32Rows1, sweepAVX512F32Rows2, sweepAVX512F32Rows3, sweepAVX512F32Rows4, sweepAVX512F32Rows5, sweepAVX512F32Rows6},
			tensor.Float16:  {sweepAVX512F16Rows1, sweepAVX512F16Rows2, sweepAVX512F16Rows3, sweepAVX512F16Rows4, sweepAVX512F16Rows5, sweepAVX512F16Rows6},
			tensor.BFloat16: {sweepAVX512BF16Rows1, sweepAVX512BF16Rows2, sweepAVX512BF16Rows3, sweepAVX512BF16Rows4, sweepAVX512BF16Rows5, sweepAVX512BF16Rows6},
		},
	}
)
