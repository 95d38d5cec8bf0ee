"""Keeps a forked child from waiting for threads that only its parent has."""

import os
import sys
import threading
import weakref
from typing import Any

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()
_threads_unsettled = False


def new_lock() -> "threading.RLock":
    """A lock that is free in a forked child, whoever held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def settle_threads() -> None:
    """The first call in a child sets one thread: a parallel region would wait for ever for OpenMP's workers."""
    global _threads_unsettled
    if _threads_unsettled:
        _threads_unsettled = False
        sys.modules["torch"].set_num_threads(1)


def _after_fork() -> None:
    global _threads_unsettled
    _threads_unsettled = "torch" in sys.modules
    for lock in _locks:
        lock._at_fork_reinit()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
