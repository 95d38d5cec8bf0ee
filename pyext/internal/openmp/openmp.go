package openmp

/*
#include <stdint.h>

void executorchGoTeamMember(uintptr_t work);
void executorch_go_parallel(uintptr_t entry, uintptr_t work, unsigned threads);
*/
import "C"

import (
	"runtime/cgo"

	"executorch_go/internal/system/parallel"
)

// Team starts each parallel region through the address of an OpenMP runtime's entry. Without one, it uses goroutines.
func Team(entry uintptr, threads int) parallel.Team {
	if entry == 0 {
		return parallel.Goroutines(threads)
	}
	return parallel.Team{Size: threads, Run: func(work func()) {
		handle := cgo.NewHandle(work)
		defer handle.Delete()
		C.executorch_go_parallel(C.uintptr_t(entry), C.uintptr_t(handle), C.unsigned(threads))
	}}
}

//export executorchGoTeamMember
func executorchGoTeamMember(work C.uintptr_t) { cgo.Handle(work).Value().(func())() }
