"""Has glibc and MKL give freed memory back to the system. They would keep it, on top of a memory limit."""

import ctypes
import dataclasses
import sys
from typing import Any

import torch

from executorch_go import _torch_private
from executorch_go._engine.steps.binding import Call


def _linux_function(library: str | None, name: str) -> Any:
    return getattr(ctypes.CDLL(library), name, None) if sys.platform == "linux" else None


# Other C libraries, such as musl, lack it.
_malloc_trim = _linux_function(None, "malloc_trim")
# MKL computes PyTorch's float32 products on x86-64, and pools their scratch memory by size.
_free_mkl_buffers = _linux_function(_torch_private.EXTENSION_FILE, _torch_private.FREE_MKL_BUFFERS)
_MKL_THREAD_BYTES = 16 * 2**20


def most_in_mkl() -> int:
    """About the bytes that its pool grows to."""
    return _MKL_THREAD_BYTES * torch.get_num_threads()


def give_back_all() -> None:
    if _free_mkl_buffers is not None:
        _free_mkl_buffers()
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))


def trimming_first(call: Call) -> Call:
    if _malloc_trim is None:
        return call

    # Observers look inside the call's function, and time it, so that stays as it is.
    def trim_and_give_arguments(slots: list[Any]) -> Any:
        _malloc_trim(ctypes.c_size_t(0))
        return call.arguments(slots)

    return dataclasses.replace(call, arguments=trim_and_give_arguments)
