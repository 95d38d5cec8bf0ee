"""Carries the routers' logits, which the auxiliary loss of a mixture of experts needs, out of a planned backbone.

A plan waits for the gradient of one result, so they travel beside the hidden states, as further features of each token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from executorch_go._recording.traced import UnrecordableError

LOGITS = "router_logits"
OPTION = "output_router_logits"


class Part(NamedTuple):
    width: int
    dtype: torch.dtype
    # Whether its rows and its length are one dimension.
    is_flat: bool


def joined(hidden: Tensor, logits: Sequence[Any]) -> tuple[Tensor, list[Part]]:
    tensors = [hidden, *logits]
    if not all(isinstance(each, Tensor) and each.dim() in (2, 3) for each in tensors):
        raise UnrecordableError(f"returns {LOGITS} that are not one row for each token")
    parts = [Part(int(each.shape[-1]), each.dtype, is_flat=each.dim() == 2) for each in tensors]
    return torch.cat([each.reshape(*hidden.shape[:2], each.shape[-1]) for each in tensors], dim=-1), parts


def parted(whole: Tensor, parts: Sequence[Part]) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The inverse of `joined`."""
    pieces = whole.split([part.width for part in parts], dim=-1)
    hidden, *logits = map(_restored, pieces, parts)
    return hidden, tuple(logits)


def _restored(piece: Tensor, part: Part) -> Tensor:
    dense = piece.to(part.dtype, memory_format=torch.contiguous_format, copy=True)
    return dense.flatten(0, 1) if part.is_flat else dense
