"""The one way into Go. Go starts at the first call, and cannot be entered in a child forked after that."""

import ctypes
import functools
import importlib
import itertools
import json
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from executorch_go import _room
from executorch_go._errors import Code, Error


class _Go(NamedTuple):
    extension: ModuleType
    release: Callable[[int], None]


_go: _Go | None = None
_go_process: int | None = None
_handle_numbers = itertools.count(1)


def reachable() -> bool:
    return _go_process is None or _go_process == os.getpid()


def _started() -> _Go:
    global _go, _go_process
    if not reachable():
        raise Error(
            "this needs executorch_go's Go runtime, which does not survive a fork. Load files and methods before "
            "forking, or start the process with the spawn method: multiprocessing.get_context('spawn'), or "
            "DataLoader(multiprocessing_context='spawn')",
            Code.INVALID_STATE,
        )
    if _go is None:
        if _go_process is None:
            _room.require_for_go()
        _go_process = os.getpid()
        extension = importlib.import_module("executorch_go._pyext")
        address = json.loads(extension.pyext_Finalizer())
        _go = _Go(extension, release=ctypes.CFUNCTYPE(None, ctypes.c_int64)(address))
    return _go


def call(function: str, *arguments: object) -> Any:
    """Calls a function of package pyext, which releases the GIL, and decodes its answer."""
    entry = getattr(_started().extension, f"pyext_{function}")
    try:
        answer = entry(*arguments)
    except RuntimeError as failure:
        code, _, message = str(failure).partition("|")
    else:
        return json.loads(answer)
    raise Error(message, int(code))


def request(**fields: object) -> str:
    return json.dumps(fields)


class _Release(functools.partial[None]):
    """Makes its call when it is collected. No Python code runs then, in which Ctrl-C would be raised and dropped."""

    __del__ = functools.partial.__call__


class Handle:
    """A number for Go to put an object behind. The object is released when the last reference to the handle goes."""

    def __init__(self, *needs: object) -> None:
        """`needs` holds what the Go object reads."""
        self.number = next(_handle_numbers)
        self.release = _Release(_started().release, self.number)
        # Held by the release itself, so that they outlast it.
        vars(self.release)["needs"] = needs

    def __reduce__(self) -> str:
        raise Error("this object holds open files, and cannot be pickled or copied", Code.NOT_SUPPORTED)
