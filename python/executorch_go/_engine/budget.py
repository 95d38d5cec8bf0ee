"""Fits each call into a memory limit. Go chooses what to compute again, and this binds and remembers its choice."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from executorch_go._engine import allocator, native
from executorch_go._engine.binding import Block, Call
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._native import go, messages, runtime
from executorch_go._text import mebibytes

# A plan that never needs more is run without a look at what the machine has free.
_NEGLIGIBLE_BYTES = 64 * 2**20
_REMEMBERED_SHAPES = 64
# A schedule that repeats steps is chosen anew once the default limit has grown by this factor.
_MORE_ROOM = 1.25
_GPU_SHARE = 0.9
_UNLIMITED = 2**62


def checked_limit(given: object) -> int | None:
    if given is None:
        return None
    if isinstance(given, str):
        try:
            given = go.parse_bytes(given)
        except Error as failure:
            raise Error(f"memory_limit {failure}") from None
    if isinstance(given, bool) or not isinstance(given, int | float | np.integer | np.floating):
        raise BadTypeError(f'memory_limit must be a number of bytes or a string such as "2GiB", not {type_name(given)}')
    if not given >= 1:
        raise Error(f"memory_limit must be positive, not {given}")
    return _UNLIMITED if given > _UNLIMITED else int(given)


@dataclasses.dataclass(frozen=True)
class Schedule:
    blocks: list[Block]
    # In bytes: the predicted peak, its part in the arena, and the limit that this was chosen for.
    peak: int
    pooled: int
    limit: int = 0
    repeats_steps: bool = False

    def is_outdated(self, limit: int) -> bool:
        if self.peak > limit:
            # One that missed its own limit already repeats all that helps.
            return self.peak <= self.limit
        return self.repeats_steps and limit > self.limit * _MORE_ROOM


class Budget:
    """The schedules of one plan."""

    def __init__(
        self, memory: messages.Memory, shelf: runtime.Handle, blocks: list[Block], where: str, device: torch.device
    ) -> None:
        self._device = device
        self._memory = memory
        self._shelf = shelf
        self._where = where
        self._own = Schedule(blocks, memory.largest.peak, memory.largest.pooled)
        self._known: dict[object, Schedule] = {}
        # For each limit, a schedule for the largest inputs. A forked child uses that for shapes that are new to it.
        self._largest: dict[int | None, Schedule] = {}

    def prepare(self, limit: int | None) -> None:
        if limit is not None and limit < self._own.peak and limit not in self._largest and runtime.reachable():
            self._largest[limit] = self._fit(None, limit)

    def schedule(self, inputs: Sequence[Any], limit: int | None) -> Schedule:
        """Raises if nothing fits. Without a limit, that is only if the machine surely lacks the memory."""
        is_negligible = self._own.peak <= min(_NEGLIGIBLE_BYTES, limit or _UNLIMITED)
        # Under torch.vmap, shapes do not show the size of a call.
        if is_negligible or not native.tensors_show_memory():
            return self._own
        shapes = tuple(tuple(x.shape) if isinstance(x, Tensor) else () for x in inputs)
        known = self._known.get((shapes, limit))
        if not runtime.reachable():
            return known or self._largest.get(limit, self._own)

        room = messages.Room(limit, limit) if limit else self._room()
        if known is None or (limit is None and known.is_outdated(room.limit)):
            if len(self._known) >= _REMEMBERED_SHAPES:
                self._known = {}
            known = self._known[shapes, limit] = self._fit(shapes, room.limit)
        if known.peak > room.most and (limit or self._memory.is_exact):
            raise self._refusal(known, shapes, limit, room.most)
        return known

    def _room(self) -> messages.Room:
        """A peak includes what the model holds already, which is no longer free."""
        held, device = self._memory.held_bytes, self._device
        if device.type == "cpu":
            free = go.memory_room(self._memory.weight_bytes)
            return messages.Room(held + free.limit, held + free.most)
        if device.type != "cuda":
            return messages.Room(_UNLIMITED, _UNLIMITED)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        # The GPU raises an error of its own, and ends no process.
        return messages.Room(held + int((torch.cuda.mem_get_info(device)[0] + cached) * _GPU_SHARE), _UNLIMITED)

    def _refusal(self, least: Schedule, shapes: Sequence[Sequence[int]], limit: int | None, most: int) -> Error:
        cause = f"memory_limit is {limit:,} bytes" if limit else f"only {most // 2**20:,} MiB are available"
        return Error(
            f"{self._where} needs a memory_limit of at least {least.peak} bytes ({mebibytes(least.peak)}) for inputs "
            f"of shapes {[list(shape) for shape in shapes]}, but {cause}. Fewer or shorter rows need less",
            Code.MEMORY_ALLOCATION_FAILED,
        )

    def _fit(self, shapes: Sequence[Sequence[int]] | None, limit: int) -> Schedule:
        request = messages.FitRequest(self._memory.planner, shapes, torch.get_num_threads(), limit)
        fitted = go.fit_memory(self._shelf, request)
        blocks = [self._reordered(fitted)] if fitted.steps else self._own.blocks
        return Schedule(blocks, fitted.peak, fitted.pooled, limit, repeats_steps=bool(fitted.steps))

    @functools.cached_property
    def _calls_of_steps(self) -> list[list[Call]]:
        """A step with several results is followed by a call that takes each."""
        grouped: list[list[Call]] = []
        for call in self._own.blocks[0].calls:
            if call.step.kind != "part":
                grouped.append([])
            grouped[-1].append(call)
        return grouped

    def _reordered(self, fitted: messages.Schedule) -> Block:
        calls: list[Call] = []
        for step in fitted.steps:
            *earlier, last = self._calls_of_steps[step.number]
            # The calls that take a step's results apart also clear the slot that held them all.
            scratch = last.free[-1:] if earlier else ()
            first, *rest = *earlier, dataclasses.replace(last, free=(*step.free, *scratch))
            if step.trims and self._device.type == "cpu":
                first = allocator.trimming_first(first)
            calls += [first, *rest]
        return Block(calls, None, 0)
