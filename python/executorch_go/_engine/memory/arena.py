"""Memory for the large results of our kernels, which stays paged in from one tensor and one call to the next.

The process's allocator would map and unmap each of them, and the first write to every page would fault.
"""

import bisect
import contextlib
import contextvars
import math
import mmap
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go import _planning
from executorch_go._engine.steps import fallbacks

_CPU = torch.device("cpu")
_current: contextvars.ContextVar["_Arena | None"] = contextvars.ContextVar("arena", default=None)


def _in_whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


class _Lease(weakref.ref[memoryview]):
    """Watches the bytes under a tensor, which last as long as any view of that does."""

    __slots__ = ("end", "start")
    start: int
    end: int


class _Arena:
    """Hands out the lowest gap that fits, so that few pages are ever touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        if sys.platform == "win32":
            self._memory = mmap.mmap(-1, size)
        else:
            self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self._bytes = memoryview(self._memory)
        self._address = torch.frombuffer(self._bytes, dtype=torch.uint8).data_ptr()
        self._gaps = [(0, size)]
        self._leases: dict[int, _Lease] = {}
        # Leases are put here by C code, in which Ctrl-C cannot be raised and dropped.
        self._ended: list[Any] = []
        self._advise("MADV_HUGEPAGE", 0, size)

    def _advise(self, advice: str, start: int, end: int) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(getattr(mmap, advice), start, end - start)

    def take(self, size: int) -> memoryview | None:
        self._reclaim()
        padded = _in_whole_pages(size)
        for position, (start, end) in enumerate(self._gaps):
            if end - start >= padded:
                self._gaps[position : position + 1] = [(start + padded, end)] if end - start > padded else []
                taken = self._bytes[start : start + size]
                lease = self._leases[start] = _Lease(taken, self._ended.append)
                lease.start, lease.end = start, start + padded
                return taken
        return None

    def _reclaim(self) -> None:
        while self._ended:
            lease = self._leases.pop(self._ended.pop().start)
            start, end = lease.start, lease.end
            first = last = bisect.bisect(self._gaps, (start, end))
            if first and self._gaps[first - 1][1] == start:
                first -= 1
                start = self._gaps[first][0]
            if last < len(self._gaps) and self._gaps[last][0] == end:
                end = self._gaps[last][1]
                last += 1
            self._gaps[first:last] = [(start, end)]

    def holds(self, value: object) -> bool:
        return isinstance(value, Tensor) and 0 <= value.data_ptr() - self._address < self.size

    def give_up_gaps(self, *, at_once: bool) -> None:
        """Unless at once, the system takes their pages only when it is short."""
        self._reclaim()
        for start, end in self._gaps:
            self._advise("MADV_DONTNEED" if at_once else "MADV_FREE", start, end)

    def give_up_from(self, start: int) -> None:
        """Only for an empty arena."""
        if start < self.size:
            self._advise("MADV_DONTNEED", start, self.size)

    def is_empty(self) -> bool:
        return not self._leases


class Pool:
    """The arenas that no call is using. All models share one pool, which goes with the last of them."""

    _shared: "weakref.ref[Pool] | None" = None

    def __init__(self) -> None:
        self._idle: list[_Arena] = []

    @staticmethod
    def shared() -> "Pool":
        pool = Pool._shared() if Pool._shared else None
        if pool is None:
            pool = Pool()
            Pool._shared = weakref.ref(pool)
        return pool

    def __reduce__(self) -> tuple[Callable[[], "Pool"], tuple[()]]:
        return Pool.shared, ()

    def lend(self, size: int) -> "Loan":
        """With a size of 0, the loan has no arena."""
        arena = self._arena_of(size) if size else None
        if size and arena is None:
            fallbacks.count("arena")
        return Loan(arena, self._idle)

    def shrink(self, size: int) -> None:
        """Keeps one arena, and no more of its pages than a size takes."""
        # It leaves the list meanwhile, so that no other thread runs in it.
        with contextlib.suppress(IndexError):
            arena = self._idle.pop()
            self._idle.clear()
            # Windows cannot give up a part.
            if hasattr(mmap, "MADV_DONTNEED"):
                arena.give_up_from(_in_whole_pages(size))
                self._idle.append(arena)

    def _arena_of(self, size: int) -> _Arena | None:
        with contextlib.suppress(IndexError):
            arena = self._idle.pop()
            if arena.size >= size:
                return arena
            del arena
        # Pages that are never touched cost nothing, and spare a new arena for each longer batch.
        with contextlib.suppress(OSError, OverflowError):
            return _Arena(_in_whole_pages(2 * size))
        return None


class Loan:
    """An arena that one call has. Unless the call ends the loan, the arena is dropped with it."""

    def __init__(self, arena: _Arena | None, idle: list[_Arena]) -> None:
        self._arena = arena
        self._idle = idle

    def run(self, work: Callable[[], list[Any]]) -> list[Any]:
        """Returns the outputs of some work, in memory of their own."""
        arena = self._arena
        if arena is None:
            return work()
        # Unlike a variable that is set and reset, a context of its own cannot be left in force by Ctrl-C.
        context = contextvars.copy_context()
        context.run(_current.set, arena)
        try:
            return [output.clone() if arena.holds(output) else output for output in context.run(work)]
        except BaseException:
            # A notebook keeps the traceback, and so the arena.
            self.give_up_gaps()
            raise

    def give_up_gaps(self) -> None:
        if self._arena is not None:
            self._arena.give_up_gaps(at_once=True)

    def end(self) -> None:
        arena, self._arena = self._arena, None
        if arena is not None:
            arena.give_up_gaps(at_once=False)
            if arena.is_empty():
                self._idle.append(arena)


def is_open() -> bool:
    return _current.get() is not None


def empty(shape: Sequence[int], dtype: torch.dtype, *, handed_out: bool = False) -> Tensor:
    """A tensor on the CPU. A large one that stays inside the call comes from its arena, if that has room."""
    arena = None if handed_out else _current.get()
    if arena is not None and (size := math.prod(shape) * dtype.itemsize) >= _planning.LARGE_BYTES:
        taken = arena.take(size)
        if taken is not None:
            return torch.frombuffer(taken, dtype=dtype).view(shape)
        fallbacks.count("arena")
    return torch.empty(shape, dtype=dtype, device=_CPU)
