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

    # Observers look inside the call's function, and time it, so that stays as it is.
    def trim_and_give_arguments(slots: list[Any]) -> Any:
        _malloc_trim(ctypes.c_size_t(0))
        return call.arguments(slots)

    return dataclasses.replace(call, arguments=trim_and_give_arguments)
