//go:build cgo

#include "_cgo_export.h"

typedef void gomp_parallel_fn(void (*member)(void *), void *data, unsigned threads, unsigned flags);

static void member(void *work) { executorchGoTeamMember((uintptr_t)work); }

void executorch_go_parallel(uintptr_t gomp_parallel, uintptr_t work, unsigned threads) {
  ((gomp_parallel_fn *)gomp_parallel)(member, (void *)work, threads, 0);
}
