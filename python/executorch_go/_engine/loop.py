"""The step loop."""

from typing import Any

import torch

from executorch_go._engine.binding import Block, WireStep, describe
from executorch_go._errors import Code, Error


def run(blocks: list[Block], slots: list[Any], where: str) -> None:
    """Runs steps on a slot table. `where` names the file and the method, for errors."""
    position, passes = 0, [0] * len(blocks)
    origin: WireStep = {}
    try:
        while position < len(blocks):
            steps, jump, target = blocks[position]
            for function, arguments, result, dtype, free, origin in steps:  # noqa: B007 (read on failure)
                value = function(*arguments(slots))
                if dtype is not None and value.dtype is not dtype:
                    value = value.to(dtype)
                slots[result] = value
                for slot in free:
                    slots[slot] = None
            if jump is not None:
                origin = jump
                if not _holds(slots[jump["args"][0]]):
                    passes[position] += target <= position
                    if target <= position and passes[position] >= jump["limit"]:
                        raise ValueError(f"its loop ran past the limit of {jump['limit']} passes")
                    position = target
                    continue
                passes[position] = 0
                for slot in jump.get("free", ()):
                    slots[slot] = None
            position += 1
    except BaseException as failure:
        # The traceback outlives the call in a notebook, and must not keep its tensors.
        slots.clear()
        if not isinstance(failure, Exception):
            raise
        raise Error(f"{where} failed at {describe(origin)}: {failure}", _code_of(failure)) from failure


def _holds(condition: object) -> bool:
    if isinstance(condition, torch.Tensor):
        return bool(condition.all())
    if not isinstance(condition, bool):
        raise TypeError("its condition is neither a bool nor a tensor")
    return condition


def _code_of(failure: Exception) -> int:
    if isinstance(failure, Error):
        return failure.code
    if isinstance(failure, MemoryError | torch.cuda.OutOfMemoryError) or "can't allocate memory" in str(failure):
        return Code.MEMORY_ALLOCATION_FAILED
    return Code.INVALID_ARGUMENT
