"""Bounds what oneDNN, which computes PyTorch's 16-bit products and its convolutions, keeps for each shape.

oneDNN keeps compiled code for its last 1,024 shapes, and torch keeps as many descriptors of that for each thread.
torch has no call that changes either. Each reads its capacity from the environment, but only at its first use, which
may be long past. So on Linux we also go through the symbol table of torch's library.
"""

import ctypes
import functools
import os
import platform
import sys
import threading
from typing import NamedTuple

from executorch_go import _torch_private
from executorch_go._native import go, messages, runtime

# What both caches hold for one shape of a product is about 0.7 MiB.
_SHAPE_BYTES = 2**20
# The layers of a transformer repeat fewer shapes than this, so a call still compiles each about once.
# internal/planner/memory counts them in a call's peak.
_FEWEST_SHAPES = 16
_DEFAULT_SHAPES = 1024

_PRIMITIVES_VARIABLE = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
_DESCRIPTORS_VARIABLE = "LRU_CACHE_CAPACITY"
# Elsewhere torch keeps one descriptor, which the variable would raise.
_KEEPS_DESCRIPTORS = platform.machine().lower() in ("x86_64", "amd64")

# glibc's requests for dlinfo.
_RTLD_DI_LINKMAP = 2
_RTLD_DI_TLS_DATA = 10


class _Bound(threading.local):
    shapes = _DEFAULT_SHAPES


_bound = _Bound()


def keep_within(spare_bytes: int) -> None:
    """Shrinks the caches that this thread uses, if they could outgrow some bytes. They never grow back."""
    shapes = max(spare_bytes // _SHAPE_BYTES, _FEWEST_SHAPES)
    if shapes >= _bound.shapes or not runtime.reachable():
        return
    library = _library()
    if library is None:
        _lower_variable(_PRIMITIVES_VARIABLE, shapes)
    else:
        library.lower_primitives(shapes)
    if _KEEPS_DESCRIPTORS:
        _lower_variable(_DESCRIPTORS_VARIABLE, shapes)
        if library is not None:
            library.reread_descriptors_variable()
    _bound.shapes = shapes


def _lower_variable(name: str, shapes: int) -> None:
    given = os.environ.get(name, "")
    if not given.isdecimal() or int(given) > shapes:
        os.environ[name] = str(shapes)


class _LinkMap(ctypes.Structure):
    _fields_ = (("base", ctypes.c_size_t), ("path", ctypes.c_char_p), ("dynamic_section", ctypes.c_void_p))


class _AddressInfo(ctypes.Structure):
    """The answer of dladdr."""

    _fields_ = (("path", ctypes.c_char_p), ("start", ctypes.c_size_t), ("symbol", ctypes.c_void_p * 2))


class _Library(NamedTuple):
    loaded: ctypes.CDLL
    controls: messages.OneDNNControls

    def lower_primitives(self, shapes: int) -> None:
        capacity = ctypes.c_int()
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self.controls.get_capacity)(ctypes.byref(capacity))
        if capacity.value > shapes:
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(self.controls.set_capacity)(shapes)

    def reread_descriptors_variable(self) -> None:
        """By the C++ ABI, a static whose guard is 0 is initialized at its next use. These then resize their cache."""
        thread_data = _ask_linker(self.loaded, _RTLD_DI_TLS_DATA)
        # A thread has none until it first uses the library.
        if thread_data:
            for guard in self.controls.guards:
                ctypes.c_uint8.from_address(thread_data + guard).value = 0


def _ask_linker(loaded: ctypes.CDLL, request: int) -> int | None:
    answer = ctypes.c_void_p()
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(loaded._handle), request, ctypes.byref(answer))
    return answer.value


@functools.cache
def _library() -> _Library | None:
    """None unless torch's library has oneDNN inside, and a symbol table that shows where."""
    if sys.platform != "linux":
        return None
    loaded = ctypes.CDLL(_torch_private.LINUX_KERNELS_LIBRARY, os.RTLD_NOLOAD)
    address = _ask_linker(loaded, _RTLD_DI_LINKMAP)
    assert address is not None
    link = _LinkMap.from_address(address)
    info = _AddressInfo()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(link.dynamic_section), ctypes.byref(info))
    controls = go.find_one_dnn(link.path, info.start)
    return _Library(loaded, controls) if controls.get_capacity and controls.set_capacity else None
