"""The kernel "mask_edges", which gives attention a mask as the keys at which each query's row changes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from executorch_go._engine.kernels.tiles import Tiles
from executorch_go._engine.steps import modes

# A row may have this many edges, whatever its length. Each takes the room of 32 bits, and is held up to three times.
_USUAL_EDGES, _KEYS_FOR_AN_EDGE = 16, 3 * 32


class MaskEdges(Tiles):
    def __call__(self, *arguments: Any) -> list[Tensor]:
        stack = arguments[3]
        if not modes.tensors_show_memory():
            # Attention then runs its inner plan, which computes the mask for itself.
            return [torch.empty(0, dtype=torch.int32, device="cpu")]
        encoded = self._edges(arguments)
        if encoded is None:
            encoded = self._bits(arguments)
        return [encoded.expand(*stack, -1)]

    def _tiles(self, arguments: tuple[Any, ...]) -> Iterator[tuple[slice, Tensor]]:
        _, row_size, _, stack = arguments[:4]
        for taken in self._ranges(stack[-1], row_size):
            yield taken, self.inner.run(self._arguments_of(taken, taken.stop - taken.start, arguments))[0]

    def _edges(self, arguments: tuple[Any, ...]) -> Tensor | None:
        """None for a mask with so many holes that bits take less."""
        parts = []
        for _, bools in self._tiles(arguments):
            keys = bools.shape[-1]
            part = _edges_of(bools, most=max(_USUAL_EDGES, keys // _KEYS_FOR_AN_EDGE))
            if part is None:
                return None
            parts.append(part)
        most = max(part.shape[-1] for part in parts)
        return torch.cat([torch.nn.functional.pad(part, (0, most - part.shape[-1]), value=keys) for part in parts], -2)

    def _bits(self, arguments: tuple[Any, ...]) -> Tensor:
        whole = None
        for taken, bools in self._tiles(arguments):
            part = _bits_of(bools)
            if whole is None:
                whole = part.new_empty(*part.shape[:-2], arguments[3][-1], part.shape[-1])
            whole[..., taken, :] = part
        assert whole is not None
        return whole


def _edges_of(bools: Tensor, most: int) -> Tensor | None:
    """A row starts as false. One with fewer edges than others is filled up with its length."""
    rows = bools.flatten(0, -2)
    changes = rows.clone(memory_format=torch.contiguous_format)
    changes[:, 1:] ^= rows[:, :-1]
    if changes.count_nonzero() > most * len(rows):
        return None
    of_rows, keys = changes.nonzero().unbind(1)
    counts = of_rows.bincount(minlength=len(rows))
    width = max([1, *counts.tolist()])
    if width > most:
        return None
    edges = rows.new_full((len(rows), width), rows.shape[1], dtype=torch.int32)
    edges[torch.arange(width, device=rows.device) < counts[:, None]] = keys.int()
    return edges.view(*bools.shape[:-1], width)


def _bits_of(bools: Tensor) -> Tensor:
    """The first key is in the lowest bit."""
    eights: Tensor = torch.nn.functional.pad(bools, (0, -bools.shape[-1] % 8)).unflatten(-1, (-1, 8)).to(torch.uint8)
    shifts = torch.arange(8, dtype=torch.uint8, device=bools.device)
    return (eights << shifts).sum(-1, dtype=torch.uint8).view(torch.int8)
