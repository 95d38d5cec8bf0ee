"""Calls that stop after the forward pass, and go on when its result's gradient arrives."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go._engine.memory.arena import Loan
from executorch_go._engine.memory.budget import UNLIMITED, Schedule
from executorch_go._engine.operators.lookup import INCOMING_GRADIENT
from executorch_go._engine.plans.bound_plan import BoundPlan
from executorch_go._engine.steps import observers
from executorch_go._engine.steps.binding import Block, Call
from executorch_go._engine.steps.modes import NoAutocast, NoAutograd


class SuspendedCall:
    """It owns all that its forward pass keeps, which goes when it does."""

    def __init__(self, plan: BoundPlan, schedule: Schedule, slots: list[Any], loan: Loan, ledger: "Ledger") -> None:
        (block,) = schedule.blocks
        stop = next(position for position, call in enumerate(block.calls) if call.step.operator == INCOMING_GRADIENT)
        self._plan = plan
        self._schedule = schedule
        self._forward, self._stop, self._backward = block.calls[:stop], block.calls[stop], block.calls[stop + 1 :]
        self._slots = slots
        self._loan = loan
        self._ledger = ledger
        self._made_by_steps = [slot for slot, value in enumerate(slots) if value is None]

    @property
    def is_waiting(self) -> bool:
        return bool(self._slots)

    def run_forward(self) -> Tensor:
        def work() -> list[Any]:
            self._run(self._forward)
            # The backward pass may read it, and the caller may write to it.
            return [self._stop.arguments(self._slots)[0].clone(memory_format=torch.contiguous_format)]

        with NoAutocast(), NoAutograd():
            result: Tensor = self._loan.run(work)[0]
        self._ledger.waiting.add(self)
        return result

    def run_backward(self, gradient: Tensor) -> list[Any]:
        """Returns all outputs of the method. It can be called once."""
        self._ledger.waiting.discard(self)
        self._ledger.make_room(self._schedule.peak)

        def work() -> list[Any]:
            self._slots[self._stop.step.results[0]] = gradient.contiguous()
            for slot in self._stop.free:
                self._slots[slot] = None
            self._run(self._backward)
            outputs = [self._slots[output.slot] for output in self._plan.outputs]
            self._slots.clear()
            return outputs

        with NoAutocast(), NoAutograd():
            outputs = self._loan.run(work)
        self._loan.end()
        return outputs

    def _run(self, calls: list[Call]) -> None:
        blocks = [Block(calls, None, 0)]
        if observers.profiling() or observers.seeking_nan():
            blocks = observers.watched(blocks, self._plan.weight_names, None)
        self._schedule.run(blocks, self._slots, self._plan.where)

    def trim(self) -> int:
        """Gives up the memory that it does not need while it waits, and returns the bytes that are left."""
        self._loan.give_up_gaps()
        kept = [self._slots[slot] for slot in self._made_by_steps]
        storages = [each.untyped_storage() for value in kept for each in observers.tensors_in(value)]
        weights = {self._slots[each.slot].untyped_storage().data_ptr() for each in self._plan.variables}
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        return sum(size for address, size in sizes.items() if address not in weights)

    def abandon(self) -> None:
        self._ledger.waiting.discard(self)
        self._slots.clear()
        self._loan.give_up_gaps()


class Ledger:
    """A memory limit, and what counts against it beside the call that is running. All programs of a model share one."""

    def __init__(self, limit: int | None, *, below: "Ledger | None" = None) -> None:
        """`below` is that of a backbone, for the programs of its head."""
        self.limit = limit
        self._below = below
        # Whether the latest call released its mapped weights.
        self.has_released = False
        # For work that the caller does while a call waits.
        self.reserved = 0
        # Whether to save memory even where there is room.
        self.is_frugal = False
        self.waiting: weakref.WeakSet[SuspendedCall] = weakref.WeakSet()

    def __reduce__(self) -> tuple[type, Sequence[object]]:
        return Ledger, (self.limit,)

    def asks_to_release(self) -> bool:
        if self._below is not None:
            return self._below.has_released or self._below.asks_to_release()
        return self.limit is not None and self.limit < UNLIMITED

    def make_room(self, peak: int) -> None:
        """Abandons waiting calls, the largest first, until a call fits beside the rest. Those must then begin again."""
        if self.limit is None or not self.waiting:
            return
        held = {call: call.trim() for call in self.waiting if call.is_waiting}
        while held and peak + self.reserved + sum(held.values()) > self.limit:
            largest = max(held, key=held.__getitem__)
            largest.abandon()
            del held[largest]
