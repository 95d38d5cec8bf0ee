"""The one way into Go. Go starts at the first call, and cannot be entered in a child forked after that."""

import importlib
import json
import os
import weakref
from types import ModuleType
from typing import Any

from executorch_go._errors import Code, Error

_extension: ModuleType | None = None
_go_process: int | None = None


def reachable() -> bool:
    return _go_process is None or _go_process == os.getpid()


def call(function: str, *arguments: object) -> Any:
    """Calls a function of package pyext, which releases the GIL, and decodes its answer."""
    global _extension, _go_process
    if not reachable():
        raise Error(
            "this needs executorch_go's Go runtime, which does not survive a fork. Load files and methods before "
            "forking, or start the process with the spawn method: multiprocessing.get_context('spawn'), or "
            "DataLoader(multiprocessing_context='spawn')",
            Code.INVALID_STATE,
        )
    if _extension is None:
        _go_process = os.getpid()
        _extension = importlib.import_module("executorch_go._pyext")
    try:
        return json.loads(getattr(_extension, f"pyext_{function}")(*arguments))
    except RuntimeError as failure:
        code, _, message = str(failure).partition("|")
    raise Error(message, int(code))


def request(**fields: object) -> str:
    return json.dumps(fields)


def _release(number: int) -> None:
    if reachable():
        call("Release", number)


class Handle:
    """Owns a Go object, which is released when the last reference to the handle goes."""

    def __init__(self, number: int, *needs: object) -> None:
        """`needs` holds what the Go object reads."""
        self.number = number
        self._needs = needs
        self.release = weakref.finalize(self, _release, number)
        # Tensors may still be read while the interpreter shuts down.
        self.release.atexit = False

    def __reduce__(self) -> str:
        raise Error("this object holds open files, and cannot be pickled or copied", Code.NOT_SUPPORTED)
