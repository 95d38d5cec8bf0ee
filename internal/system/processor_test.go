package system

import (
	"strings"
	"testing"
)

func TestACapOnlyTakesAway(t *testing.T) {
	newest := Processor{ISA: AVX512, RunsKernels: true, NativeBFloat16: true}
	older, plain := Processor{ISA: AVX2, RunsKernels: true}, Processor{}
	for _, c := range []struct {
		name        string
		given, want Processor
	}{
		{"", newest, newest},
		{"avx512", newest, newest},
		{" AVX2\r", newest, older},
		{"avx512", older, older},
		{"avx2", plain, plain},
		{"neon", newest, newest},
		{"avx2", Processor{ISA: I8MM}, Processor{ISA: I8MM}},
		{"i8mm", Processor{ISA: NEON}, Processor{ISA: NEON}},
		{"DotProd", Processor{ISA: I8MM, NativeBFloat16: true}, Processor{ISA: DotProd, RunsKernels: true}},
		{"portable", newest, Processor{RunsKernels: true}},
		{"portable", plain, Processor{RunsKernels: true}},
	} {
		if got, err := c.given.capped(c.name); err != nil || got != c.want {
			t.Errorf("%q makes %+v of %+v: %v", c.name, got, c.given, err)
		}
	}
	if _, err := newest.capped("sse2"); err == nil || !strings.Contains(err.Error(), "EXECUTORCH_GO_ISA is 'sse2'") {
		t.Errorf("got %v", err)
	}
}
