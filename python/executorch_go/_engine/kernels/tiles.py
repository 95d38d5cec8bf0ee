"""The kernel "tiles", which runs its inner plan on some rows at a time. Package tiling describes its arguments."""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from executorch_go._engine.memory import arena, paging
from executorch_go._engine.steps import modes
from executorch_go._engine.steps.inner import InnerPlan, WithInnerPlan
from executorch_go._files import tensors
from executorch_go._native.messages import Step, TileSettings


class Tiles(WithInnerPlan):
    def __init__(self, step: Step, inner: InnerPlan) -> None:
        super().__init__(inner)
        self._settings = msgspec.json.decode(step.settings, type=TileSettings)
        self._dtypes = list(map(tensors.dtype_named, step.dtypes))
        self._handed_out = step.handed_out
        self._cut = [(position, dim) for position, dim in enumerate(self._settings.arguments) if dim >= 0]

    def __call__(self, *arguments: Any) -> list[Tensor]:
        _, row_size, wanted = arguments[:3]
        position, dim = self._cut[0]
        length = arguments[position].shape[dim]
        chosen = _chosen_rows(wanted)
        rows = length if chosen is None else len(chosen)
        ranges = self._ranges(rows, row_size)
        if len(ranges) == 1 and chosen is None:
            return self.inner.run((length, *arguments[1:]))

        results: list[Tensor] = []
        for tile in ranges:
            taken = tile if chosen is None else chosen[tile]
            own = self._arguments_of(taken, tile.stop - tile.start, arguments)
            parts = self.inner.run(own)
            paging.release(own[position] for position in self._settings.releases)
            results = results or self._new_results(parts, length, skips=chosen is not None)
            self._gather(results, parts, taken)
            # The next tile can then have their memory.
            del own, parts
        return [result.to(dtype) for result, dtype in zip(results, self._dtypes, strict=True)]

    def _ranges(self, rows: int, row_size: int) -> list[slice]:
        settings = self._settings
        most = min(max(settings.elements // max(1, row_size), settings.fewest_rows), settings.most_rows)
        tiles = max(1, -(-rows // most))
        return [slice(tile * rows // tiles, (tile + 1) * rows // tiles) for tile in range(tiles)]

    def _arguments_of(self, taken: slice | Tensor, rows: int, arguments: Sequence[Any]) -> list[Any]:
        own = [rows, *arguments[1:]]
        for position, dim in self._cut:
            own[position] = arguments[position][_along(dim, taken)]
        return own

    def _new_results(self, parts: list[Tensor], length: int, *, skips: bool) -> list[Tensor]:
        results = []
        for position, (part, dim) in enumerate(zip(parts, self._settings.results, strict=True)):
            if dim < 0:
                wide = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype
                results.append(torch.zeros_like(part, dtype=wide))
                continue
            shape = (*part.shape[:dim], length, *part.shape[dim + 1 :])
            is_pooled = arena.is_open() and position not in self._handed_out
            result = arena.empty(shape, part.dtype) if is_pooled else part.new_empty(shape)
            results.append(result.zero_() if skips else result)
        return results

    def _gather(self, results: list[Tensor], parts: list[Tensor], taken: slice | Tensor) -> None:
        for result, part, dim in zip(results, parts, self._settings.results, strict=True):
            if dim < 0:
                result.add_(part)
            else:
                result[_along(dim, taken)] = part


def _along(dim: int, taken: slice | Tensor) -> tuple[slice | Tensor, ...]:
    return (*[slice(None)] * dim, taken)


def _chosen_rows(wanted: Tensor | None) -> Tensor | None:
    """None for all. If no row is wanted, the first is run all the same, to give the results their shapes."""
    if wanted is None or not modes.tensors_show_memory():
        return None
    chosen = wanted.reshape(-1).nonzero().squeeze(1)
    if len(chosen) == wanted.numel():
        return None
    return chosen if len(chosen) else chosen.new_zeros(1)
