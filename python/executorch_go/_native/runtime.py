"""Calls Go, and starts it at its first use. Go cannot be entered in a child that was forked after that."""

import ctypes
import functools
import importlib
import itertools
import os
from collections.abc import Callable

import msgspec

from executorch_go._errors import BadTypeError, Code, Error, type_name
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


@functools.cache
def _extension() -> dict[str, Callable[..., str]]:
    """Its import starts Go."""
    functions = vars(importlib.import_module("executorch_go._pyext"))
    _invoke(functions["pyext_CapISA"], encode(os.environ.get("EXECUTORCH_GO_ISA", "")))
    return functions


def call(name: str, *arguments: object) -> str:
    """Returns the reply as JSON."""
    _start()
    return _invoke(_extension()[name], *arguments)


def _invoke(function: Callable[..., str], *arguments: object) -> str:
    try:
        return function(*arguments)
    except RuntimeError as failure:
        code, _, message = str(failure).partition("|")
    raise Error(message, int(code))


def encode(argument: object) -> str:
    try:
        return msgspec.json.encode(argument, enc_hook=_plain).decode()
    except UnicodeEncodeError as failure:
        raise Error(f"{failure.object!r} is not valid Unicode") from None


def _plain(value: object) -> str | int:
    if isinstance(value, Handle):
        return value.number
    # msgspec takes no subclass of str or int, such as NumPy's strings.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    raise BadTypeError(f"{type_name(value)} is not allowed here")


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    def __deepcopy__(self, memo: object) -> "Message":
        return self


@functools.cache
def _finalizer() -> Callable[[int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_int64)(int(call("pyext_Finalizer")))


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
