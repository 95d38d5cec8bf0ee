"""A tensor's element type, shape and memory order."""

import dataclasses
from collections.abc import Sequence

from executorch_go._text import shaped


@dataclasses.dataclass(frozen=True)
class TensorLayout:
    """The dtype, shape and memory order of a stored tensor. `DataMap.layout` gives one.

    Attributes:
        dtype: PyTorch's name for the dtype, such as `"float32"`.
        sizes: The size of each dimension.
        dim_order: The dimensions in the order that they have in memory, from the outermost to the innermost. A
            contiguous tensor has `(0, 1, 2, ...)`.
    """

    dtype: str
    sizes: tuple[int, ...]
    dim_order: tuple[int, ...]

    def __str__(self) -> str:
        return shaped(self.dtype, self.sizes)


def strides_of(sizes: Sequence[int], dim_order: Sequence[int]) -> list[int]:
    strides, stride = [0] * len(sizes), 1
    for dim in reversed(dim_order):
        strides[dim] = stride
        stride *= max(sizes[dim], 1)
    return strides


def memory_order(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dim order to store a tensor in: channels-last if it is so, and else row-major.

    Programs declare no other orders for weights, so a transposed tensor must be stored row-major to fit them.
    """
    row_major = tuple(range(len(sizes)))
    if len(sizes) in (4, 5) and 0 not in sizes:
        for order in (row_major, (0, *row_major[2:], 1)):
            dense = strides_of(sizes, order)
            if all(size == 1 or have == want for size, have, want in zip(sizes, strides, dense, strict=True)):
                return order
    return row_major
