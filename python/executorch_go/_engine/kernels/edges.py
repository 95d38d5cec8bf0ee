"""The kernel "mask_edges", which gives attention a mask as the keys at which each query's row changes."""

from typing import Any

import torch
from torch import Tensor

from executorch_go._engine.kernels.tiles import Tiles
from executorch_go._engine.steps import modes


class MaskEdges(Tiles):
    def __call__(self, *arguments: Any) -> list[Tensor]:
        _, row_size, _, stack = arguments[:4]
        if not modes.tensors_show_memory():
            # Attention then runs its inner plan, which computes the mask for itself.
            return [torch.empty(0, dtype=torch.int32, device="cpu")]
        parts = []
        for taken in self._ranges(stack[-1], row_size):
            (rows,) = self.inner.run(self._arguments_of(taken, taken.stop - taken.start, arguments))
            parts.append(_edges_of(rows))
        most, keys = max(part.shape[-1] for part in parts), rows.shape[-1]
        padded = [torch.nn.functional.pad(part, (0, most - part.shape[-1]), value=keys) for part in parts]
        return [torch.cat(padded, dim=-2).expand(*stack, most)]


def _edges_of(bools: Tensor) -> Tensor:
    """A row starts as false. One with fewer edges than others is filled up with its length."""
    rows = bools.flatten(0, -2)
    changes = rows.clone(memory_format=torch.contiguous_format)
    changes[:, 1:] ^= rows[:, :-1]
    of_rows, keys = changes.nonzero().unbind(1)
    counts = of_rows.bincount(minlength=len(rows))
    most = max([1, *counts.tolist()])
    edges = rows.new_full((len(rows), most), rows.shape[1], dtype=torch.int32)
    edges[torch.arange(most, device=rows.device) < counts[:, None]] = keys.int()
    return edges.view(*bools.shape[:-1], most)
