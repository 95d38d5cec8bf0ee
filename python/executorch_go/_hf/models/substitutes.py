"""Puts a dispatcher in the place of a function of transformers or PEFT. It leaves to that all that is not ours."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

_LIBRARIES = ("accelerate", "executorch_go", "huggingface_hub", "peft", "timm", "torch", "transformers", "trl")
# Hugging Face's package `kernels` wraps the forward of attention. A user's own file may well have that name.
_LIBRARY_PARTS = ("kernels._internals.", "kernels.layer.")


def is_a_librarys(value: object) -> bool:
    value = getattr(value, "__func__", value)
    if isinstance(value, functools.partial):
        return is_a_librarys(value.func)
    home = home_of(value)
    package = home.partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names or home.startswith(_LIBRARY_PARTS)


def home_of(function: object) -> str:
    """functools.wraps gives a function another's module, but not its globals."""
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


def offer(owner: object, name: str, ours: Callable[..., Any]) -> None:
    """`ours` returns NotImplemented for a call that it leaves alone. A function that a user has put there stays."""
    theirs = getattr(owner, name, None)
    if theirs is None or home_of(theirs) == __name__ or not is_a_librarys(theirs):
        return

    @functools.wraps(theirs, updated=())
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        # torch.compile could not follow ours, which no compiled model needs.
        result = NotImplemented if torch.compiler.is_dynamo_compiling() else ours(*args, **kwargs)
        return theirs(*args, **kwargs) if result is NotImplemented else result

    setattr(owner, name, dispatch)
