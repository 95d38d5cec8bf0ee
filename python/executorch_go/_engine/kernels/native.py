"""Calls the kernels that are written in Go."""

import array
import ctypes
import functools
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._engine.steps import fallbacks, modes
from executorch_go._files import tensors
from executorch_go._native import go, runtime

_INTEL_OPENMP = "libiomp5md.dll"


@functools.cache
def openmp() -> int:
    """The entry to the OpenMP runtime that torch uses, whose threads then run our kernels. It is 0 if there is none."""
    if sys.platform == "win32":
        # There, Intel's runtime lacks GNU's entry.
        find_loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        find_loaded.restype = ctypes.c_void_p
        is_loaded = find_loaded(_INTEL_OPENMP) is not None
        name, libraries = "__kmpc_fork_call", [ctypes.CDLL(_INTEL_OPENMP)] if is_loaded else []
    else:
        name, libraries = "GOMP_parallel", [ctypes.CDLL(_torch_private.EXTENSION_FILE)]
    if sys.platform == "linux":
        # As the dynamic linker does, so that a runtime that was preloaded wins over the one that torch links.
        libraries.insert(0, ctypes.CDLL(None))
    entries = [library[name] for library in libraries if hasattr(library, name)]
    return (ctypes.cast(entries[0], ctypes.c_void_p).value or 0) if entries else 0


def team() -> int:
    """The entry for one run of a kernel."""
    entry = openmp()
    if not entry:
        fallbacks.count("openmp")
    return entry


def is_usable() -> bool:
    return runtime.reachable() and modes.tensors_show_memory()


@functools.cache
def _dtype_codes() -> dict[torch.dtype, int]:
    names = [dtype.name for dtype in go.tables().dtypes]
    readable = ("bfloat16", "bool", "float16", "float32", "int8", "int32", "int64")
    return {tensors.dtype_named(name): names.index(name) for name in readable}


class Kernel:
    """Go is given the settings at the first run, so a kernel can be made in a forked child."""

    def __init__(self, name: str, settings: bytes) -> None:
        self._name = name
        self._settings = settings
        self._handle: runtime.Handle | None = None

    def run(self, operands_and_results: Sequence[Tensor]) -> bool:
        """Returns False, with the results unset, if the kernel does not take such tensors."""
        if self._handle is None:
            handle = runtime.Handle()
            go.open_kernel(handle, self._name, self._settings.decode())
            self._handle = handle
        codes = _dtype_codes()
        words: list[int] = []
        try:
            for tensor in operands_and_results:
                words += (tensor.data_ptr(), codes[tensor.dtype], tensor.dim(), *tensor.shape, *tensor.stride())
        except KeyError:
            return False
        packed = array.array("q", words)
        return go.run_kernel(self._handle, *packed.buffer_info(), team(), torch.get_num_threads())


class Shared(dict[tuple[str, bytes], Kernel]):
    """Kernels by their name and settings. The steps of a plan share them, since its layers are all alike."""

    def __missing__(self, key: tuple[str, bytes]) -> Kernel:
        return self.setdefault(key, Kernel(*key))
