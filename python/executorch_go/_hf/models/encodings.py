"""The ways in which a checkpoint may hold a weight other than as its model wants it, and how each is read."""

import dataclasses
import functools

import torch
from torch import Tensor

from executorch_go import _planning
from executorch_go._engine.kernels import native, packed, products
from executorch_go._engine.operators.experts import Block, dense_block
from executorch_go._files import tensors
from executorch_go._files.datamap import Entry
from executorch_go._files.source import PackedSource, Source
from executorch_go._native import go
from executorch_go._native.messages import PackedSettings, ProductChoice, ProductSettings

_PANEL_ELEMENTS = 2**21
# A part of a weight this large is still in cache when it has been converted.
_ELEMENTS_AT_ONCE = 2**19


@dataclasses.dataclass(frozen=True, eq=False)
class Unconverted:
    tensor: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def values(self) -> Tensor:
        return self.tensor

    def rows_at(self, indices: Tensor) -> Tensor:
        return torch.embedding(self.tensor, indices)

    def times(self, x: Tensor, *, transposed: bool) -> Tensor:
        matrix = self.tensor.t() if transposed else self.tensor
        parts = matrix.split(max(1, _ELEMENTS_AT_ONCE // len(matrix)), dim=1)
        return torch.cat([x @ part.to(x.dtype) for part in parts], dim=1)

    def blocks_of(self, expert: int, *, transposed: bool) -> list[Block]:
        return [dense_block(self.tensor[expert], transposed=transposed)]


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    # For a stack, it has the rows of all the matrices.
    matrix: packed.Matrix
    shape: tuple[int, ...]
    # Where a plan finds it.
    source: Source
    key: str

    @staticmethod
    def at(key: str, entry: Entry) -> "Packed":
        source = entry.range.source
        assert isinstance(source, PackedSource) and entry.layout is not None
        described = source.described
        levels, scales = (
            tensors.over(source.blob_source.load(part.range.offset, part.range.size, private=True), part.layout)
            for part in (described.levels, described.scales)
        )
        shape = tuple(entry.layout.sizes)
        matrix = packed.Matrix(levels, scales, None, described.bits, described.group, columns=shape[-1])
        return Packed(matrix, shape, source.blob_source, key)

    @property
    def dtype(self) -> torch.dtype:
        return self.matrix.scales.dtype

    def values(self) -> Tensor:
        return self.matrix.expanded().reshape(self.shape)

    def rows_at(self, indices: Tensor) -> Tensor:
        return self.matrix.rows_at(indices)

    def times(self, x: Tensor, *, transposed: bool) -> Tensor:
        matrix = self.matrix
        settings = PackedSettings(
            bits=matrix.bits,
            group=matrix.group,
            rows=len(matrix.levels),
            columns=matrix.columns,
            transposed=transposed,
            panel_elements=_PANEL_ELEMENTS,
        )
        in_go = _planning.allows_kernels() and x.is_cpu and native.is_usable()
        return _product(settings, x.dtype, in_go=in_go).times_packed(x, matrix)

    def blocks_of(self, expert: int, *, transposed: bool) -> list[Block]:
        rows = self.shape[1]
        own = dataclasses.replace(self, matrix=self.matrix.row_range(expert * rows, (expert + 1) * rows))
        return [Block(rows, functools.partial(own.times, transposed=transposed))]


@functools.cache
def _product(settings: PackedSettings, dtype: torch.dtype, *, in_go: bool) -> products.Product:
    choice = go.choose_packed_product(tensors.name_of(dtype)) if in_go else ProductChoice(0, few="aten", many="aten")
    return products.Product(ProductSettings(choice, has_bias=False, packed=settings), native.Shared(), handed_out=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Joined:
    """What transformers makes of several tensors as it loads them, such as one stack of all experts' matrices."""

    # Their elements, one after another, are its own.
    parts: tuple[Tensor, ...]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def values(self) -> Tensor:
        return torch.cat(self.parts).view(self.shape)

    def rows_at(self, indices: Tensor) -> Tensor:
        return torch.embedding(self.values(), indices)

    def times(self, x: Tensor, *, transposed: bool) -> Tensor:
        return Unconverted(self.values()).times(x, transposed=transposed)

    def blocks_of(self, expert: int, *, transposed: bool) -> list[Block]:
        count = len(self.parts) // self.shape[0]
        return [dense_block(part, transposed=transposed) for part in self.parts[expert * count :][:count]]


Encoding = Unconverted | Packed | Joined
