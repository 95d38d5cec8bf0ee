//go:build cgo

#include "_cgo_export.h"

#ifdef _WIN32

// The entry is Intel's __kmpc_fork_call. It uses as many threads as torch has set for the calling one.
struct location {
  int32_t reserved_1, flags, reserved_2, reserved_3;
  const char *source;
};
typedef void member_fn(int32_t *global_number, int32_t *number, void *work);
typedef void fork_call_fn(struct location *, int32_t arguments, member_fn *, ...);

static void member(int32_t *global_number, int32_t *number, void *work) { executorchGoTeamMember((uintptr_t)work); }

void executorch_go_parallel(uintptr_t entry, uintptr_t work, unsigned threads) {
  enum { c_style = 2 };
  static struct location unknown = {.flags = c_style, .source = ";unknown;unknown;0;0;;"};
  ((fork_call_fn *)entry)(&unknown, 1, member, (void *)work);
}

#else

// The entry is GOMP_parallel.
typedef void gomp_parallel_fn(void (*member)(void *), void *data, unsigned threads, unsigned flags);

static void member(void *work) { executorchGoTeamMember((uintptr_t)work); }

void executorch_go_parallel(uintptr_t entry, uintptr_t work, unsigned threads) {
  ((gomp_parallel_fn *)entry)(member, (void *)work, threads, 0);
}

#endif
