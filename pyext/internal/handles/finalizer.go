package handles

/*
#include <stdint.h>

uintptr_t executorch_go_finalizer(void);
*/
import "C"

// Finalizer is the address of a C function that releases the int64 it is given, and does nothing in a forked child.
func Finalizer() uintptr { return uintptr(C.executorch_go_finalizer()) }

//export executorchGoRelease
func executorchGoRelease(number C.int64_t) { Release(int64(number)) }
