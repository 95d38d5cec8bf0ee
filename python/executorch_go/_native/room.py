"""Checks that Go has room to start. It aborts the process where it cannot get memory."""

import mmap
import os
import sys

from executorch_go._errors import Code, Error

_MIB = 2**20
# Go reserves this much for its heap and its tables, with what the C allocator takes for its threads.
# With less it starts at some limits and aborts at others.
_RESERVED = 1536 * _MIB
# What it writes to while it starts and opens a program, apart from the stacks of its threads.
_WRITTEN = 128 * _MIB
_USUAL_STACK = 8 * _MIB
_HELPER_THREADS = 6


def require_for_go() -> None:
    if sys.platform != "linux":
        return
    import resource

    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    threads = len(os.sched_getaffinity(0)) + _HELPER_THREADS
    writable = _WRITTEN + threads * (stack if stack > 0 else _USUAL_STACK)
    _require(_RESERVED + writable, 0, "address space; raise RLIMIT_AS (ulimit -v)")
    if resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY:
        _require(writable, mmap.PROT_READ | mmap.PROT_WRITE, "private memory; raise RLIMIT_DATA (ulimit -d)")


def _require(size: int, protection: int, remedy: str) -> None:
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=protection).close()
    except OSError:
        message = f"executorch_go's Go runtime cannot start: it needs another {size // _MIB} MiB of {remedy}"
        raise Error(message, Code.MEMORY_ALLOCATION_FAILED) from None
