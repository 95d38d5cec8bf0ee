"""Switches torch's modes in ways that Ctrl-C cannot leave in force: torch.no_grad and its kin run Python code."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# Steps run under these two. Unlike inference mode, they leave results ordinary tensors.
NoAutocast = torch._C._DisableAutocast
NoAutograd = torch._C._AutoDispatchBelowADInplaceOrView


def outside_inference_mode() -> AbstractContextManager[Any]:
    """For making tensors that last. One made in inference mode could not be updated or saved by autograd outside it."""
    return torch._C._InferenceMode(False)


def keeping_grad_mode(work: Callable[[], Result]) -> Result:
    """Calls code that uses torch.no_grad."""
    enabled = torch.is_grad_enabled()
    try:
        return work()
    finally:
        torch._C._set_grad_enabled(enabled)
