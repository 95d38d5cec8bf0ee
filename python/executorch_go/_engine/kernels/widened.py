"""A product with a 16-bit or packed weight by ATen's float32, on a block of each factor at a time."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from executorch_go._engine.kernels import packed
from executorch_go._engine.memory import arena

# As in Go's product.Provider.Scratch.
_SIDE = 1024

# Gives a block of the weight in float32, for a part of its depth and one of its width.
Blocks = Callable[[slice, slice], Tensor]


def multiply(y: Tensor, x: Tensor, blocks: Blocks, step: int, bias: Sequence[Tensor]) -> None:
    """A block of the weight starts at a multiple of `step`."""
    for rows, columns in itertools.product(_parts(len(x), 1), _parts(y.shape[1], step)):
        sums = arena.empty(y[rows, columns].shape, torch.float32)
        sums[:] = bias[0].expand_as(y)[rows, columns] if bias else 0
        for depth in _parts(x.shape[1], step):
            sums.addmm_(_in_float32(x[rows, depth]), blocks(depth, columns))
        y[rows, columns] = sums
        # The next can then have its memory.
        del sums


def _parts(length: int, step: int) -> list[slice]:
    size = math.ceil(length / math.ceil(length / _SIDE) / step) * step
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _in_float32(block: Tensor) -> Tensor:
    if block.dtype is torch.float32:
        return block
    # A transposed block stays so, which makes the copy a straight one.
    if block.stride(1) > block.stride(0):
        return _in_float32(block.t()).t()
    return arena.empty(block.shape, torch.float32).copy_(block)


def dense_blocks(weight: Tensor) -> Blocks:
    return lambda depth, columns: _in_float32(weight[depth, columns])


def packed_blocks(matrix: packed.Matrix, panels: packed.Panels) -> Blocks:
    def block(depth: slice, columns: slice) -> Tensor:
        down, along = (columns, depth) if panels.is_transposed else (depth, columns)
        part = matrix.row_range(down.start, down.stop).column_range(along.start, along.stop)
        values = panels.expanded(part, torch.float32, arena.empty([len(part.levels) * part.columns], torch.float32))
        return values.t() if panels.is_transposed else values

    return block
