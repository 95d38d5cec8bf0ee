"""The step loop."""

from typing import Any

import torch

from executorch_go._engine.steps.binding import Block, Call, describe
from executorch_go._errors import Code, Error, out_of_memory, type_name
from executorch_go._native.messages import Step


class _StepError(Exception):
    """Names the innermost step that failed. Its cause is what that raised."""


def run(blocks: list[Block], slots: list[Any], where: str) -> None:
    """Runs steps on a slot table. `where` names the file and the method, for errors."""
    try:
        run_steps(blocks, slots)
    except _StepError as failed:
        failure = failed.__cause__
        assert isinstance(failure, Exception)
        if _is_lack_of_memory(failure):
            raise out_of_memory(where, f"It failed at {failed}: {str(failure) or type_name(failure)}") from failure
        code = failure.code if isinstance(failure, Error) else Code.INVALID_ARGUMENT
        raise Error(f"{where} failed at {failed}: {failure}", code) from failure


def run_steps(blocks: list[Block], slots: list[Any]) -> None:
    """For a step that has steps of its own."""
    passes = [0] * len(blocks)
    number = 0
    call: Call | None = None
    try:
        while number < len(blocks):
            block = blocks[number]
            for call in block.calls:
                value = call.function(*call.arguments(slots))
                if call.dtype is not None and value.dtype is not call.dtype:
                    value = value.to(call.dtype)
                slots[call.result] = value
                for slot in call.free:
                    slots[slot] = None
            call = None
            if block.jump is None:
                number += 1
            else:
                number = _follow(block.jump, number, block.target, slots, passes)
    except BaseException as failure:
        # The traceback outlives the call in a notebook, and must not keep its tensors.
        slots.clear()
        if not isinstance(failure, Exception) or isinstance(failure, _StepError):
            raise
        step = call.step if call else blocks[number].jump
        assert step is not None
        raise _StepError(describe(step)) from failure


def _follow(jump: Step, number: int, target: int, slots: list[Any], passes: list[int]) -> int:
    """Returns the number of the next block. `passes` counts, for each block, how often in a row it has jumped back."""
    if _holds(slots[jump.args[0]]):
        passes[number] = 0
        for slot in jump.free:
            slots[slot] = None
        return number + 1
    if target <= number:
        passes[number] += 1
        if passes[number] >= jump.limit:
            raise ValueError(f"its loop ran past the limit of {jump.limit} passes")
    return target


def _holds(condition: object) -> bool:
    if isinstance(condition, torch.Tensor):
        return bool(condition.all())
    if not isinstance(condition, bool):
        raise TypeError("its condition is neither a bool nor a tensor")
    return condition


def _is_lack_of_memory(failure: Exception) -> bool:
    # For the CPU, torch raises a plain RuntimeError. Its words differ on Windows, and for C++'s own allocations.
    words = ("can't allocate memory", "DefaultCPUAllocator: not enough memory", "std::bad_alloc")
    return isinstance(failure, MemoryError | torch.cuda.OutOfMemoryError) or any(text in str(failure) for text in words)
