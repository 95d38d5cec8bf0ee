"""The kernel "experts": a product with frozen experts, whose matrices it reads as the checkpoint stores them."""

import functools
from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from executorch_go._engine.kernels import native, packed, products
from executorch_go._engine.memory import arena
from executorch_go._engine.operators.experts import Block, Stack
from executorch_go._native.messages import ExpertSettings, Step


class Experts:
    def __init__(self, step: Step, kernels: native.Shared) -> None:
        self._settings = msgspec.json.decode(step.settings, type=ExpertSettings)
        self._products = [products.Product(each, kernels, handed_out=False) for each in self._settings.products]
        self._empty = functools.partial(arena.empty, handed_out=bool(step.handed_out))

    def __call__(self, x: Tensor, choices: Tensor, parts: Sequence[Tensor], scales: Sequence[Tensor | None]) -> Tensor:
        settings = self._settings
        experts, rows, _ = settings.shape

        def blocks_of(expert: int) -> list[Block]:
            if len(parts) == 1:
                return [self._block(0, parts, scales, slice(expert * rows, (expert + 1) * rows))]
            count = len(parts) // experts
            return [self._block(expert * count + each, parts, scales, slice(None)) for each in range(count)]

        stack = Stack(settings.shape, settings.transposed, blocks_of)
        return stack.multiply(x, choices, sums=settings.sums, empty=self._empty if arena.is_open() else None)

    def _block(self, part: int, parts: Sequence[Tensor], all_scales: Sequence[Tensor | None], rows: slice) -> Block:
        kind, scales = self._settings.product_of[part], all_scales[part]
        product, packing = self._products[kind], self._settings.products[kind].packed
        stored = parts[part].flatten(0, -2)[rows]
        if packing and scales is not None:
            matrix = packed.Matrix(stored, scales[rows], None, packing.bits, packing.group, packing.columns)
            return Block(len(stored), functools.partial(product.times_packed, matrix=matrix))
        weight = stored.t() if self._settings.transposed else stored
        # A product in float32 widens its weight as it reads.
        return Block(len(stored), lambda x: product.mm(x, weight if x.dtype is torch.float32 else weight.to(x.dtype)))
