"""The kernels that Go runs. Where it cannot, the steps that they stand for run instead."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from torch import Tensor

from executorch_go._engine.kernels import native
from executorch_go._engine.memory import arena
from executorch_go._engine.steps import fallbacks
from executorch_go._engine.steps.inner import InnerPlan, WithInnerPlan
from executorch_go._files import tensors
from executorch_go._native.messages import KernelCall, Step


class Fused(WithInnerPlan):
    def __init__(self, step: Step, inner: InnerPlan, kernels: native.Shared) -> None:
        super().__init__(inner)
        call = msgspec.json.decode(step.settings, type=KernelCall)
        self._kernel = kernels[step.kernel, bytes(call.kernel)]
        self._name = step.kernel
        self._operands = call.operands
        self._spread = step.spread
        self._allocators = [_allocator(step, position) for position in range(len(step.results))]

    def __call__(self, *arguments: Any) -> Any:
        results = None if self.is_watched or not native.is_usable() else self._run_natively(arguments)
        if results is None:
            fallbacks.count(self._name)
            results = self.inner.run(arguments)
        return results if self._spread else results[0]

    def _run_natively(self, arguments: Sequence[Any]) -> list[Tensor] | None:
        shapes = arguments[self._operands :]
        results = [allocate(shape) for allocate, shape in zip(self._allocators, shapes, strict=False)]
        return results if self._kernel.run((*arguments[: self._operands], *results)) else None


def _allocator(step: Step, position: int) -> Callable[[Sequence[int]], Tensor]:
    dtype = tensors.dtype_named(step.dtypes[position])
    empty = functools.partial(arena.empty, dtype=dtype, handed_out=position in step.handed_out)
    layout = step.layouts[position] if step.layouts else None
    if layout is None:
        return empty
    order = layout.dim_order
    restoring = sorted(range(len(order)), key=order.__getitem__)
    return lambda shape: empty([shape[dim] for dim in order]).permute(restoring)
