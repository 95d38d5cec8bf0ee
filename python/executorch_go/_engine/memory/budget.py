"""Fits each call into a memory limit. Go chooses what to compute again, and this binds and remembers its choice."""

import dataclasses
import functools
import math
import time
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from executorch_go._engine.memory import allocator, arena, onednn, paging
from executorch_go._engine.steps import fallbacks, loop, modes, observers
from executorch_go._engine.steps.binding import Block, Call
from executorch_go._errors import BadTypeError, Error, out_of_memory, type_name
from executorch_go._native import go, messages, runtime
from executorch_go._text import mebibytes

# A plan that never needs more is run without a look at what the machine has free.
_NEGLIGIBLE_BYTES = 64 * 2**20
_REMEMBERED_SHAPES = 64
# A slowed schedule is chosen anew once the default limit has grown by this factor.
_MORE_ROOM = 1.25
# Asking the system takes as long as a small model's call.
_SECONDS_BETWEEN_LOOKS = 1
_GPU_SHARE = 0.9
UNLIMITED = 2**62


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
    return UNLIMITED if given > UNLIMITED else int(given)


@dataclasses.dataclass(frozen=True)
class Schedule:
    blocks: list[Block]
    # In bytes: the predicted peak, its part in the arena, and the limit that this was chosen for.
    peak: int
    pooled: int
    advice: Sequence[messages.Advice]
    limit: int = 0
    # Whether it repeats steps or trims the allocator, which both take time.
    is_slowed: bool = False
    releases_weights: bool = False

    @functools.cached_property
    def releasing(self) -> "Schedule":
        return dataclasses.replace(self, blocks=paging.advised(self.blocks, self.advice), releases_weights=True)

    def run(self, blocks: list[Block], slots: list[Any], where: str) -> None:
        """Runs all or some of its steps."""
        work = functools.partial(loop.run, blocks, slots, where)
        if self.releases_weights:
            paging.run(work)
        else:
            work()
        if observers.profiling() and runtime.reachable():
            sizes = f"{mebibytes(self.peak)} private as predicted, {mebibytes(go.resident_size().peak)} peak resident"
            with torch.profiler.record_function(f"executorch_go: memory: {sizes}"):
                pass

    def is_outdated(self, limit: int) -> bool:
        if self.peak > limit:
            # One that missed its own limit already repeats all that helps.
            return self.peak <= self.limit
        return self.is_slowed and limit > self.limit * _MORE_ROOM


class _Room(NamedTuple):
    """The peak that a call aims for, and the highest that it may have."""

    limit: int
    most: int


def _is_tight(limit: int, peak: int) -> bool:
    """Whether a call might not fit beside what calls of other shapes have left."""
    return limit < 2 * peak + allocator.most_in_mkl()


class Budget:
    """The schedules of one plan."""

    # The last that any plan has run under a tight limit.
    _latest: "ClassVar[weakref.ref[Schedule] | None]" = None

    def __init__(
        self, memory: messages.Memory, planners: runtime.Handle, blocks: list[Block], where: str, device: torch.device
    ) -> None:
        self._device = device
        self._memory = memory
        self._planners = planners
        self._where = where
        self._own = Schedule(blocks, memory.largest.peak, memory.largest.pooled, memory.largest.advice)
        self._known: dict[object, Schedule] = {}
        # Of the calls so far. The largest inputs that the plan takes may be far beyond any that it gets.
        self._highest_peak = 0
        # Schedules share these, since few of their steps differ.
        self._bound_steps: dict[messages.ScheduledStep, list[Call]] = {}
        # For each limit, a schedule for the largest inputs. A forked child uses that for shapes that are new to it.
        self._largest: dict[int | None, Schedule] = {}
        self._looked_at = -math.inf
        self._free = 0

    def prepare(self, limit: int | None) -> None:
        if limit and _is_tight(limit, self._own.peak) and limit not in self._largest and runtime.reachable():
            self._largest[limit] = self._fit(None, limit)

    def schedule(self, inputs: Sequence[Any], given_limit: int | None, reserved: int, *, is_frugal: bool) -> Schedule:
        """Raises if nothing fits. Without a limit, that is only if the machine surely lacks the memory.

        `reserved` is the part of a limit that the caller needs for itself. A frugal schedule repeats cheap steps
        even if there is room.
        """
        limit = given_limit and max(given_limit - reserved, 1)
        if self._own.peak <= _NEGLIGIBLE_BYTES and not _is_tight(limit or UNLIMITED, self._own.peak):
            self._bound_onednn(limit or UNLIMITED, self._own.peak)
            return self._own
        # Under torch.vmap, shapes do not show the size of a call.
        if not modes.tensors_show_memory():
            fallbacks.count("memory_limit")
            return self._own
        shapes = tuple(tuple(x.shape) if isinstance(x, Tensor) else () for x in inputs)
        known = self._known.get((shapes, limit, is_frugal))
        if not runtime.reachable():
            fallbacks.count("memory_limit")
            return known or self._largest.get(limit, self._own)

        room = _Room(limit, limit) if limit else self._room()
        if known is None or (limit is None and known.is_outdated(room.limit)):
            if len(self._known) >= _REMEMBERED_SHAPES:
                self._known = {}
            if self._device.type == "cpu" and _is_tight(room.limit, self._highest_peak or self._own.peak):
                # The search needs memory too.
                allocator.give_back_all()
            known = self._known[shapes, limit, is_frugal] = self._fit(shapes, room.limit, is_frugal=is_frugal)
        if known.peak > room.most and (limit or self._memory.is_exact):
            raise self._refusal(known.peak + reserved, shapes, given_limit, room.most)
        # A call that has had to repeat steps leaves nothing of the limit.
        is_pressed = known.is_slowed and _is_tight(room.limit, known.peak)
        self._highest_peak = max(self._highest_peak, room.limit if is_pressed else known.peak)
        self._bound_onednn(room.limit, self._highest_peak)
        if _is_tight(room.limit, self._highest_peak):
            self._drop_leftovers(known, room.limit)
        return known

    def should_release(self, schedule: Schedule, *, is_asked: bool) -> bool:
        """Whether a call is to release its mapped weights. Unless that is asked for, it is if they do not fit."""
        if not (schedule.advice and self._device.type == "cpu" and runtime.reachable() and modes.tensors_show_memory()):
            return False
        return is_asked or schedule.peak - self._memory.held_bytes + self._memory.weights.bytes > self._free_lately()

    def _free_lately(self) -> int:
        if (now := time.monotonic()) > self._looked_at + _SECONDS_BETWEEN_LOOKS:
            self._looked_at, self._free = now, go.memory_room(0).free
        return self._free

    def _drop_leftovers(self, schedule: Schedule, limit: int) -> None:
        """Shapes divide their memory differently between the arena, the C library and MKL, and each keeps its most."""
        if self._device.type != "cpu" or (Budget._latest and Budget._latest() is schedule):
            return
        Budget._latest = weakref.ref(schedule)
        arena.Pool.shared().shrink(schedule.pooled + max(0, limit - 2 * schedule.peak))
        allocator.give_back_all()

    def _bound_onednn(self, limit: int, peak: int) -> None:
        """Its caches get what the peak leaves."""
        if self._memory.shapes_vary and self._device.type == "cpu":
            onednn.keep_within(limit - peak)

    def _room(self) -> _Room:
        """A peak includes what the model holds already, which is no longer free."""
        held, device = self._memory.held_bytes, self._device
        if device.type == "cpu":
            free = go.memory_room(self._memory.weights.bytes)
            return _Room(held + free.limit, held + free.most)
        if device.type != "cuda":
            return _Room(UNLIMITED, UNLIMITED)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        # The GPU raises an error of its own, and ends no process.
        return _Room(held + int((torch.cuda.mem_get_info(device)[0] + cached) * _GPU_SHARE), UNLIMITED)

    def _refusal(self, least: int, shapes: Sequence[Sequence[int]], limit: int | None, most: int) -> Error:
        cause = f"memory_limit is {limit:,} bytes" if limit else f"only {most // 2**20:,} MiB are available"
        return out_of_memory(
            self._where,
            f"It needs a memory_limit of at least {least} bytes ({mebibytes(least)}) for inputs of shapes "
            f"{[list(shape) for shape in shapes]}, but {cause}. {self._resident_under(least)}"
            "Fewer or shorter rows need less",
        )

    def _resident_under(self, limit: int) -> str:
        if self._device.type != "cpu":
            return ""
        # What earlier calls have left would be counted twice.
        arena.Pool.shared().shrink(0)
        allocator.give_back_all()
        resident = go.resident_size().now + limit - self._memory.held_bytes + self._memory.weights.bytes_at_once
        return f"That is private memory, and the process's peak resident size would be about {mebibytes(resident)}. "

    def _fit(self, shapes: Sequence[Sequence[int]] | None, limit: int, *, is_frugal: bool = False) -> Schedule:
        request = messages.FitRequest(self._memory.planner, shapes, torch.get_num_threads(), limit, is_frugal)
        fitted = go.fit_memory(self._planners, request)
        blocks = [self._reordered(fitted)] if fitted.steps else self._own.blocks
        return Schedule(blocks, fitted.peak, fitted.pooled, fitted.advice, limit, is_slowed=bool(fitted.steps))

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
            if step not in self._bound_steps:
                self._bound_steps[step] = self._calls_of(step)
            calls += self._bound_steps[step]
        return Block(calls, None, 0)

    def _calls_of(self, step: messages.ScheduledStep) -> list[Call]:
        *earlier, last = self._calls_of_steps[step.number]
        # The calls that take a step's results apart also clear the slot that held them all.
        scratch = last.free[-1:] if earlier else ()
        first, *rest = *earlier, dataclasses.replace(last, free=(*step.free, *scratch))
        if step.trims and self._device.type == "cpu":
            first = allocator.trimming_first(first)
        return [first, *rest]
