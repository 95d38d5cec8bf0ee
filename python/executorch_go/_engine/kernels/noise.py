"""The kernel "noise", which gives dropout's mask. For one state of the generator, it gives the same mask each time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from executorch_go._engine.memory import arena
from executorch_go._engine.steps import modes


def mask(state: Tensor, shape: Sequence[int], probability: float) -> Tensor:
    if not modes.tensors_show_memory():
        # torch.vmap has rules of its own for random operators.
        return torch.native_dropout(torch.ones(shape, device=state.device), 1 - probability, True)[1]
    # No other thread can draw from a generator of our own.
    own = torch.Generator().set_state(state)
    drawn = arena.empty(shape, torch.bool).bernoulli_(probability, generator=own)
    # Only the first drawing finds the process's generator at that state, and moves it on.
    if torch.equal(torch.get_rng_state(), state):
        torch.set_rng_state(own.get_state())
    return drawn
