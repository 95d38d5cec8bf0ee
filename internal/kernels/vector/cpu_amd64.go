package vector

import "golang.org/x/sys/cpu"

//go:generate go run ./generate -out routines_amd64.s -stubs routines_amd64.go -pkg vector

// supported lists the instruction sets that this processor has, best first.
func supported() (sets []*instructionSet) {
	if cpu.X86.HasAVX512F && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL && cpu.X86.HasAVX512BW {
		sets = append(sets, &avx512)
	}
	// Every processor with AVX2 and FMA also has F16C.
	if cpu.X86.HasAVX2 && cpu.X86.HasFMA {
		sets = append(sets, &avx2)
	}
	return sets
}
