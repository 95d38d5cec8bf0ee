//go:build unix

package startup

/*
#include <sys/resource.h>

static struct rlimit open_files;
static int known;

// The priority puts this before the constructor that starts Go.
__attribute__((constructor(101))) static void remember_limit(void) { known = getrlimit(RLIMIT_NOFILE, &open_files) == 0; }

static void restore_limit(void) {
  if (known) {
    setrlimit(RLIMIT_NOFILE, &open_files);
  }
}
*/
import "C"

import _ "syscall" // so that its init runs before ours

func init() { C.restore_limit() }
