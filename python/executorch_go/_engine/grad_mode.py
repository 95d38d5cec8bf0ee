"""Keeps Ctrl-C from changing grad mode."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def keeping_grad_mode(work: Callable[[], Result]) -> Result:
    """Calls code that uses torch.no_grad, which Ctrl-C can stop between switching autograd off and on again."""
    enabled = torch.is_grad_enabled()
    try:
        return work()
    finally:
        torch._C._set_grad_enabled(enabled)
