package openmp

/*
#include <stdint.h>

void executorchGoTeamMember(uintptr_t work);
void executorch_go_parallel(uintptr_t gomp_parallel, uintptr_t work, unsigned threads);
*/
import "C"

import (
	"runtime/cgo"

	"executorch_go/matmul"
)

// Team calls the GOMP_parallel function at an address. Without one, it uses goroutines.
func Team(gompParallel uintptr, threads int) matmul.Team {
	if gompParallel == 0 {
		return matmul.Goroutines(threads)
	}
	return func(work func()) {
		handle := cgo.NewHandle(work)
		defer handle.Delete()
		C.executorch_go_parallel(C.uintptr_t(gompParallel), C.uintptr_t(handle), C.unsigned(threads))
	}
}

//export executorchGoTeamMember
func executorchGoTeamMember(work C.uintptr_t) { cgo.Handle(work).Value().(func())() }
