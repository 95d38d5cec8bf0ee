"""Keeps only the mapped weights in memory that a call is using. Go's schedule says when each is needed."""

import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from executorch_go._engine.steps.binding import Block, Call
from executorch_go._files import pages
from executorch_go._native.messages import Advice, Step

Result = TypeVar("Result")

_is_on = contextvars.ContextVar("paging", default=False)
_STEP = Step("release_weights", instruction=-1)
_NO_SLOTS = slice(0, 0)


def run(work: Callable[[], Result]) -> Result:
    """Within the work, kernels release each part of a weight that they have finished with."""
    context = contextvars.copy_context()
    context.run(_is_on.set, True)
    return context.run(work)


def is_on() -> bool:
    return _is_on.get()


def release(parts: Iterable[Tensor | None]) -> None:
    if is_on():
        for part in parts:
            pages.release(part)


def advised(blocks: Sequence[Block], advice: Sequence[Advice]) -> list[Block]:
    """The same steps, with a call between them for each piece of advice."""
    due = {each.after: [_call_for(each)] for each in advice}
    steps_run = itertools.count(1)
    calls = due.pop(0, [])
    advised_blocks = []
    for block in blocks:
        for call in block.calls:
            # A part only takes one of a step's results.
            calls += [call] if call.step.kind == "part" else [call, *due.get(next(steps_run), ())]
        advised_blocks.append(dataclasses.replace(block, calls=calls))
        calls = []
        if block.jump:
            next(steps_run)
    return advised_blocks


def _call_for(advice: Advice) -> Call:
    return Call(functools.partial(_follow, advice), lambda slots: (slots,), _NO_SLOTS, None, (), _STEP)


def _follow(advice: Advice, slots: list[Any]) -> tuple[()]:
    for slot in advice.release:
        pages.release(slots[slot])
    for slot in advice.read_ahead:
        pages.read_ahead(slots[slot])
    return ()
