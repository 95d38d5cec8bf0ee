"""Has glibc give the pages of freed tensors back to the system. It would keep them, on top of a memory limit."""

import ctypes
import dataclasses
import sys
from typing import Any

from executorch_go._engine.binding import Call

# Other C libraries, such as musl, lack it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trimming_first(call: Call) -> Call:
    if _malloc_trim is None:
        return call

    def trim_and_run(*arguments: Any) -> Any:
        _malloc_trim(ctypes.c_size_t(0))
        return call.function(*arguments)

    return dataclasses.replace(call, function=trim_and_run)
