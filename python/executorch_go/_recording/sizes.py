"""Sizes that report what a model's code asks of them, so that a branch shows without being taken."""

import collections
import math
import sys
from collections.abc import Callable
from typing import Any

from executorch_go._native.messages import RecordedComparison
from executorch_go._recording.log import Log

# Beyond all sizes, and within what Go can fit.
_FAR = 2**60


class Comparisons:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._times: collections.Counter[str] = collections.Counter()
        self.made: list[RecordedComparison] = []
        # What torch asks of a size concerns only the call that it was given to.
        self.is_inside_torch = False

    def note(self, difference: int, *, escapes: bool = False) -> None:
        if self.is_inside_torch:
            return
        frame, module = sys._getframe(2), self._log.modules.running[-1]
        place = f"{module} {frame.f_code.co_name} {frame.f_lineno}"
        self._times[place] += 1
        self.made.append(RecordedComparison(f"{place} {self._times[place]}", module, difference, escapes))


class Size(int):
    comparisons: Comparisons

    @staticmethod
    def make(number: int, comparisons: Comparisons) -> "Size":
        size = Size(number)
        size.comparisons = comparisons
        return size

    def __bool__(self) -> bool:
        self.comparisons.note(self.real)
        return self.real != 0


def _compared(plain: Callable[..., Any]) -> Callable[..., Any]:
    def method(size: Size, other: Any) -> Any:
        if isinstance(other, int | float) and abs(other.real) < _FAR:
            size.comparisons.note(size.real - math.floor(other.real))
        return plain(size, other)

    return method


def _calculated(plain: Callable[..., Any]) -> Callable[..., Any]:
    def method(size: Size, *others: Any) -> Any:
        result = plain(size, *others)
        if isinstance(result, int):
            return Size.make(result, size.comparisons)
        if result is not NotImplemented or isinstance(others[0], float):
            size.comparisons.note(size.real, escapes=True)
        return result

    return method


def _escaped(plain: Callable[..., Any]) -> Callable[..., Any]:
    def method(size: Size) -> Any:
        size.comparisons.note(size.real, escapes=True)
        return plain(size)

    return method


_BINARY = "add sub mul floordiv truediv mod divmod pow and or xor lshift rshift".split()
for _wrap, _names in (
    (_compared, "eq ne lt le gt ge".split()),
    (_calculated, [*_BINARY, *(f"r{name}" for name in _BINARY), *"neg pos abs invert round trunc floor ceil".split()]),
    (_escaped, "int float hash".split()),
):
    for _name in _names:
        setattr(Size, f"__{_name}__", _wrap(getattr(int, f"__{_name}__")))
