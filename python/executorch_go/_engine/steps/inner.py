"""The plans that steps hold: what a fused kernel stands for, and the work of one tile."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from executorch_go._engine.steps import loop
from executorch_go._engine.steps.binding import Binder, Block
from executorch_go._native.messages import Steps

# Wraps a plan's calls for observers. It takes the names of the weights in the plan's slots.
Watch: TypeAlias = Callable[[list[Block], Mapping[int, str]], list[Block]]


class InnerPlan:
    """It is read and bound at its first run, since most never run."""

    def __init__(self, message: msgspec.Raw, new_binder: Callable[[Steps], Binder]) -> None:
        self._message = message
        self._new_binder = new_binder
        self._watch: Watch | None = None

    def watched(self, watch: Watch) -> "InnerPlan":
        twin = InnerPlan(self._message, self._new_binder)
        twin._watch = watch
        return twin

    @functools.cached_property
    def _bound(self) -> tuple[Steps, list[Block], list[Any]]:
        plan = msgspec.json.decode(self._message, type=Steps)
        binder = self._new_binder(plan)
        blocks = binder.blocks(plan.steps)
        return plan, self._watch(blocks, plan.weight_names) if self._watch else blocks, binder.table

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        plan, blocks, literals = self._bound
        slots = literals.copy()
        for given in plan.inputs:
            slots[given.slot] = arguments[given.position]
        loop.run_steps(blocks, slots)
        return [slots[output.slot] for output in plan.outputs]


class WithInnerPlan:
    """A kernel that has one."""

    def __init__(self, inner: InnerPlan) -> None:
        self.inner = inner
        self.is_watched = False

    def __call__(self, *arguments: Any) -> Any:
        raise NotImplementedError

    def watched(self, watch: Watch) -> "WithInnerPlan":
        """The same kernel, running its plan for observers to see each step."""
        twin = copy.copy(self)
        twin.inner = self.inner.watched(watch)
        twin.is_watched = True
        return twin
