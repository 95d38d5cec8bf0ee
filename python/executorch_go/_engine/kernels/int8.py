"""A product in int8 by ATen. Go rounds the factors before it, and scales the sums after it."""

import functools
from collections.abc import Callable, Sequence

import msgspec
import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._engine.kernels import native
from executorch_go._engine.memory import arena
from executorch_go._native.messages import PackedSettings

# As in Go's product.Provider.Scratch.
_ROWS_AT_ONCE, _PANEL_BYTES = 1024, 8 << 20

# Gives the tensors of the weight's columns from a start to an end.
Columns = Callable[[int, int], Sequence[Tensor]]


@functools.cache
def aten_sums_exactly() -> bool:
    """oneDNN saturates where ONEDNN_MAX_CPU_ISA denies it VNNI."""
    side, level = 64, 127
    levels = torch.full((side, side), level, dtype=torch.int8, device="cpu")
    return bool((_torch_private.int_mm(levels, levels.t()) == side * level**2).all())


class Int8Product:
    def __init__(self, slab_depth: int, packed: PackedSettings | None, kernels: native.Shared) -> None:
        self._slab_depth = slab_depth
        self._packed = packed
        self._kernels = kernels
        self._rescaling = kernels["rescaling", b"{}"]

    def multiply(self, y: Tensor, x: Tensor, columns: Columns, column_step: int, bias: Sequence[Tensor]) -> bool:
        """Returns False if Go does not take the tensors. A panel starts at a multiple of `column_step`."""
        (rows, depth), width = x.shape, y.shape[1]
        slabs = -(-depth // self._slab_depth)
        bands = -(-rows // _ROWS_AT_ONCE)
        column_bytes = slabs * max(self._slab_depth, 4 * -(-rows // bands))
        step = max(1, _PANEL_BYTES // column_bytes // column_step) * column_step
        for band in range(bands):
            taken = slice(band * rows // bands, (band + 1) * rows // bands)
            left = self._quantized([x[taken].t()], None, depth, taken.stop - taken.start)
            for start in range(0, width, step):
                part = (taken, slice(start, end := min(start + step, width)))
                right = self._quantized(columns(start, end), self._packed, depth, end - start)
                biases = [each.expand_as(y)[part] for each in bias]
                if not (left and right and self._multiply(y[part], left, right, biases)):
                    return False
                # The next can then have its memory.
                del right
            del left
        return True

    def _quantized(
        self, tensors: Sequence[Tensor], packed: PackedSettings | None, depth: int, lines: int
    ) -> tuple[Tensor, Tensor] | None:
        slabs = -(-depth // self._slab_depth)
        levels = arena.empty((slabs, lines, self._slab_depth), torch.int8)
        scales = arena.empty((slabs, lines), torch.float32)
        kernel = self._kernels["quantization", msgspec.json.encode({"packed": packed, "depth": depth})]
        return (levels, scales) if kernel.run((*tensors, levels, scales)) else None

    def _multiply(self, y: Tensor, left: Sequence[Tensor], right: Sequence[Tensor], bias: Sequence[Tensor]) -> bool:
        sums = arena.empty((len(left[0]), *y.shape), torch.int32)
        for slab, of_x, of_weight in zip(sums, left[0], right[0], strict=True):
            _torch_private.int_mm(of_x, of_weight.t(), out=slab)
        return self._rescaling.run((sums, left[1], right[1], *bias, y))
