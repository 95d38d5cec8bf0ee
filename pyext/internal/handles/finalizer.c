//go:build cgo

#include <unistd.h>

#include "_cgo_export.h"

static int go_process;

static void release(int64_t number) {
  if (getpid() == go_process) {
    executorchGoRelease(number);
  }
}

uintptr_t executorch_go_finalizer(void) {
  go_process = getpid();
  return (uintptr_t)release;
}
