"""The kernel "experts": a product with frozen experts, whose matrices it reads as the checkpoint stores them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from executorch_go._engine.kernels import native, packed, products
from executorch_go._engine.memory import arena, paging
from executorch_go._engine.operators.experts import Block, Stack
from executorch_go._files import pages
from executorch_go._native.messages import ExpertSettings, Step


class _Stored(NamedTuple):
    """One expert's share of a part."""

    part: int
    matrix: Tensor
    scales: Tensor | None


def _stored(part: int, parts: Sequence[Tensor], all_scales: Sequence[Tensor | None], rows: slice) -> _Stored:
    scales = all_scales[part]
    return _Stored(part, parts[part].flatten(0, -2)[rows], None if scales is None else scales[rows])


class Experts:
    def __init__(self, step: Step, kernels: native.Shared) -> None:
        self._settings = msgspec.json.decode(step.settings, type=ExpertSettings)
        self._products = [products.Product(each, kernels, handed_out=False) for each in self._settings.products]
        self._empty = functools.partial(arena.empty, handed_out=bool(step.handed_out))

    def __call__(self, x: Tensor, choices: Tensor, parts: Sequence[Tensor], scales: Sequence[Tensor | None]) -> Tensor:
        settings = self._settings
        experts, rows, _ = settings.shape

        def stored_of(expert: int) -> list[_Stored]:
            if len(parts) == 1:
                return [_stored(0, parts, scales, slice(expert * rows, (expert + 1) * rows))]
            count = len(parts) // experts
            return [_stored(expert * count + each, parts, scales, slice(None)) for each in range(count)]

        def blocks_of(expert: int) -> list[Block]:
            return [Block(len(each.matrix), functools.partial(self._times, each)) for each in stored_of(expert)]

        if paging.is_on():
            for expert in choices.clamp(0, experts - 1).unique().tolist():
                for each in stored_of(expert):
                    pages.read_ahead(each.matrix)
                    pages.read_ahead(each.scales)
        stack = Stack(settings.shape, settings.transposed, blocks_of)
        return stack.multiply(x, choices, sums=settings.sums, empty=self._empty if arena.is_open() else None)

    def _times(self, stored: _Stored, x: Tensor) -> Tensor:
        kind = self._settings.product_of[stored.part]
        product, packing = self._products[kind], self._settings.products[kind].packed
        if packing and stored.scales is not None:
            matrix = packed.Matrix(stored.matrix, stored.scales, None, packing.bits, packing.group, packing.columns)
            y = product.times_packed(x, matrix)
        else:
            weight = stored.matrix.t() if self._settings.transposed else stored.matrix
            # A product in float32 widens its weight as it reads.
            y = product.mm(x, weight if x.dtype is torch.float32 else weight.to(x.dtype))
        paging.release([stored.matrix, stored.scales])
        return y
