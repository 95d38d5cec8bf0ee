"""Switches torch's modes in ways that Ctrl-C cannot leave in force: torch.no_grad and its kin run Python code."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import torch

from executorch_go import _torch_private

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Steps run under these two. Unlike inference mode, they leave results ordinary tensors.
NoAutocast = _torch_private.NoAutocast
NoAutograd = _torch_private.NoAutograd


def outside_inference_mode() -> AbstractContextManager[Any]:
    """For making tensors that last. One made in inference mode could not be updated or saved by autograd outside it."""
    return _torch_private.InferenceMode(False)


def keeping_grad_mode(work: Callable[[], Result]) -> Result:
    """Calls code that uses torch.no_grad."""
    enabled = torch.is_grad_enabled()
    try:
        return work()
    finally:
        _torch_private.set_grad_enabled(enabled)


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keeps torch.compile out of a function."""
    disabled: Callable[Arguments, Result] = _torch_private.disable_compiler_lazily(function)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return (disabled if _torch_private.COMPILER_MODULE in sys.modules else function)(*arguments, **keywords)

    return call


def tensors_show_memory() -> bool:
    """They do not under torch.vmap and its kin."""
    return not _torch_private.is_inside_transform()
