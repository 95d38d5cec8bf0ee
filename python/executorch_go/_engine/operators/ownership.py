"""Makes an operator's results its own. A plan writes to them and hands them out, as an out variant allows.

Schemas are no guide: `_unsafe_view` and `lift` return their argument's memory without saying so, and that may be the
read-only mapping of a file.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from executorch_go._files import tensors


def unaliased(function: Callable[..., Any]) -> Callable[..., Any]:
    """Copies the results that share memory with an argument."""
    return _copying(function, _shares_memory)


def copied(function: Callable[..., Any]) -> Callable[..., Any]:
    """Copies every result. A user's kernel may also return a table that it keeps, or a tensor over a pointer."""
    return _copying(function, lambda result, arguments: True)


def _copying(
    function: Callable[..., Any], needs_copy: Callable[[Tensor, Sequence[object]], bool]
) -> Callable[..., Any]:
    def own(result: object, arguments: Sequence[object]) -> object:
        return result.clone() if isinstance(result, Tensor) and needs_copy(result, arguments) else result

    def call(*arguments: object) -> object:
        result = function(*arguments)
        if isinstance(result, list | tuple):
            return [own(item, arguments) for item in result]
        return own(result, arguments)

    return call


def _shares_memory(result: Tensor, arguments: Sequence[object]) -> bool:
    for argument in arguments:
        if isinstance(argument, Tensor):
            if tensors.may_share_memory(result, argument):
                return True
        elif type(argument) is tuple and _shares_memory(result, argument):
            return True
    return False
