"""The steps that call no operator. internal/planner/ir/node.go says what each kind does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._native.messages import Step


def function_for(step: Step, dtype: torch.dtype | None) -> Callable[..., Any]:
    match step.kind:
        case "reshape":
            return torch.reshape
        case "list":
            return functools.partial(_gather_within, step.limit) if step.limit else _gather
        case "convert":
            return functools.partial(Tensor.to, dtype=dtype, copy=True)
        case "copy" | "dense":
            return _densifier(step)
        case "append_row":
            return functools.partial(_append_row, step.limit)
        case "commit":
            return _commit
        case "move":
            return _same
        case _:
            raise Error(f"there is no step of kind {step.kind!r}", Code.INTERNAL)


def part(position: int, count: int, dtype: torch.dtype | None, results: Sequence[Any]) -> object:
    """Takes one of several results."""
    if len(results) != count:
        raise ValueError(f"it gave {len(results)} results, and {count} were declared")
    result = results[position]
    # A gradient that was not asked for is None.
    return result if dtype is None or result is None else result.to(dtype)


def _same(value: object) -> object:
    return value


def _gather(*items: object) -> tuple[object, ...]:
    return items


def _gather_within(limit: int, *sizes: int) -> tuple[int, ...]:
    if max(map(abs, sizes)) > limit:
        raise ValueError(f"sizes {list(sizes)} are far past the shapes that it declares")
    return sizes


def _densifier(step: Step) -> Callable[..., Tensor]:
    (layout,) = step.layouts
    assert layout is not None
    always_copies = step.kind == "copy"
    if list(layout.dim_order) != sorted(layout.dim_order):
        return functools.partial(tensors.dense, dim_order=layout.dim_order, copy=always_copies)
    return functools.partial(torch.clone, memory_format=torch.contiguous_format) if always_copies else Tensor.contiguous


def _append_row(limit: int, stack: Tensor, row: Tensor, number: int) -> tuple[Tensor, Tensor]:
    if number == 0:
        stack = row.new_empty((limit, *row.shape))
    stack[number] = row
    return stack, stack[: number + 1]


def _commit(*targets_then_sources: Tensor) -> None:
    count = len(targets_then_sources) // 2
    # One call, so that Ctrl-C cannot leave some state old and some new.
    _torch_private.copy_each(targets_then_sources[:count], targets_then_sources[count:])
