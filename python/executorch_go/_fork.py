"""Keeps a forked child from waiting for threads that only its parent has."""

import os
import sys
import threading

_just_forked = False


class ProcessLock:
    """A lock that is free in a forked child, whoever held it."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def get(self) -> "threading.RLock":
        """Use it in a `with` directly. It is entered and left in C, so Ctrl-C cannot leave it held."""
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.RLock())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ProcessLock, ()


def use_one_thread_after_fork() -> None:
    """The first call in a child sets one thread: a parallel region would wait for ever for OpenMP's workers."""
    global _just_forked
    if _just_forked:
        sys.modules["torch"].set_num_threads(1)
        _just_forked = False


def _after_fork() -> None:
    global _just_forked
    _just_forked = "torch" in sys.modules


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
