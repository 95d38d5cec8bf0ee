"""Starts Go at its first use. Go cannot be entered in a child that was forked after that."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from executorch_go._errors import Code, Error
from executorch_go._native import room

_go_process: int | None = None
_handle_numbers = itertools.count(1)


def reachable() -> bool:
    return _go_process is None or _go_process == os.getpid()


def _start() -> None:
    global _go_process
    if not reachable():
        raise Error(
            "this needs executorch_go's Go runtime, which does not survive a fork. Load files and methods before "
            "forking, or start the process with the spawn method: multiprocessing.get_context('spawn'), or "
            "DataLoader(multiprocessing_context='spawn')",
            Code.INVALID_STATE,
        )
    if _go_process is None:
        room.require_for_go()
        _go_process = os.getpid()


class _Extension:
    """Stands for the extension module, whose import starts Go."""

    def __getattr__(self, name: str) -> object:
        if not name.startswith("pyext_"):
            raise AttributeError(name)
        _start()
        return getattr(_module(), name)


@functools.cache
def _module() -> object:
    import executorch_go._pyext

    return executorch_go._pyext


if TYPE_CHECKING:
    from executorch_go import _pyext as extension
else:
    extension = _Extension()

__all__ = ["Handle", "extension", "reachable"]


@functools.cache
def _finalizer() -> Callable[[int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_int64)(int(extension.pyext_Finalizer()))


class _Release(functools.partial[None]):
    """Makes its call when it is collected. No Python code runs then, in which Ctrl-C would be raised and dropped."""

    __del__ = functools.partial.__call__


class Handle:
    """A number for Go to put an object behind. The object is released when the last reference to the handle goes."""

    def __init__(self, *needs: object) -> None:
        """`needs` holds what the Go object reads."""
        self.number = next(_handle_numbers)
        self.release = _Release(_finalizer(), self.number)
        # Held by the release itself, so that they outlast it.
        vars(self.release)["needs"] = needs

    def __reduce__(self) -> str:
        raise Error("this object holds open files, and cannot be pickled or copied", Code.NOT_SUPPORTED)
