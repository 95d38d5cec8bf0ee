"""Lets a product leave out the tokens that are not live, by gathering the rows of the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go._engine.memory import arena
from executorch_go._engine.steps import modes
from executorch_go._native import messages


class Skipping:
    def __init__(self, multiply: Callable[..., Tensor], settings: messages.Skipping, handed_out: bool) -> None:
        self._multiply = multiply
        self._settings = settings
        self._handed_out = handed_out

    def __call__(self, *given: Any) -> Tensor:
        *arguments, live = given
        if not modes.tensors_show_memory() or live.all():
            return self._multiply(*arguments)
        tokens = live.flatten().nonzero().squeeze(1)
        parts = tokens.tensor_split(max(1, -(-len(tokens) // self._settings.tokens_at_once)))
        return self._summed(parts, *arguments) if self._settings.sums else self._by_rows(parts, arguments, live)

    def _summed(self, parts: Sequence[Tensor], turned: Tensor, y: Tensor) -> Tensor:
        total = torch.zeros(len(turned), y.shape[1], dtype=torch.promote_types(y.dtype, torch.float32), device=y.device)
        for tokens in parts:
            total += torch.mm(_gathered(turned.t(), tokens).t(), _gathered(y, tokens))
        return total.to(y.dtype)

    def _by_rows(self, parts: Sequence[Tensor], arguments: list[Any], live: Tensor) -> Tensor:
        x = arguments[self._settings.left]
        y = None
        for tokens in parts:
            arguments[self._settings.left] = _gathered(x.flatten(0, -2), tokens)
            rows = self._multiply(*arguments)
            if y is None:
                y = arena.empty((live.numel(), rows.shape[1]), rows.dtype, handed_out=self._handed_out).zero_()
            y.index_copy_(0, tokens, rows)
            # The next part can then have their memory.
            arguments[self._settings.left] = None
            del rows
        assert y is not None
        return y.view(*x.shape[:-1], -1)


def _gathered(x: Tensor, tokens: Tensor) -> Tensor:
    return torch.index_select(x, 0, tokens, out=arena.empty((len(tokens), x.shape[1]), x.dtype))
