"""The kernels that read a quantized matrix as it is stored. The pass read_packed describes their arguments."""

import dataclasses
import functools
import math
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from executorch_go._engine.kernels import native
from executorch_go._engine.memory import arena
from executorch_go._engine.steps import fallbacks
from executorch_go._files import tensors
from executorch_go._native.messages import Message, Step

# This many 4-bit levels lie together: the first half in low nibbles, and the rest in high ones.
_BLOCK = 32
# Expanding by PyTorch's kernels takes up to 16 bytes an element, where the plan allows for 2.
_PORTABLE_SHARE = 8


class Settings(Message, frozen=True):
    bits: int
    group: int
    transposed: bool
    columns: int
    native: bool
    panel_elements: int


@dataclasses.dataclass(frozen=True)
class Matrix:
    """Its elements are (level - zero) x scale, in the dtype of the scales. Those have a column for each group."""

    levels: Tensor
    scales: Tensor
    zeros: Tensor | None
    bits: int
    group: int
    columns: int

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        zeros = None if self.zeros is None else change(self.zeros)
        return dataclasses.replace(self, levels=change(self.levels), scales=change(self.scales), zeros=zeros)

    def row_range(self, start: int, end: int) -> "Matrix":
        return self.mapped(lambda part: part[start:end])

    @property
    def column_step(self) -> int:
        """A range of columns that starts at a multiple of this keeps its groups."""
        return _BLOCK if self.group >= self.columns else math.lcm(_BLOCK, self.group)

    def column_range(self, start: int, end: int) -> "Matrix":
        """`start` is that of a block."""
        levels = self.levels[:, start:end] if self.bits == 8 else self.levels[:, start // 2 : _padded(end, _BLOCK) // 2]
        groups: slice | Tensor = slice(start // self.group, -(-end // self.group))
        group = min(self.group, end - start)
        if start % self.column_step:
            groups, group = torch.arange(start, end, device=levels.device) // self.group, 1
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return Matrix(levels, self.scales[:, groups], zeros, self.bits, group, end - start)

    def unpacked_levels(self) -> Tensor:
        """One in each byte."""
        if self.bits == 8:
            return self.levels
        pairs = self.levels.unflatten(1, (-1, _BLOCK // 2))
        return torch.cat([(pairs << 4) >> 4, pairs >> 4], dim=2).flatten(1)[:, : self.columns]

    def expanded(self) -> Tensor:
        """By PyTorch's kernels, on any device."""
        levels = self.unpacked_levels()
        if self.columns % self.group:
            levels = torch.nn.functional.pad(levels, (0, -self.columns % self.group))
        values: Tensor = levels.to(self.scales.dtype).unflatten(1, (-1, self.group))
        if self.zeros is not None:
            values.sub_(self.zeros.unsqueeze(2))
        return values.mul_(self.scales.unsqueeze(2)).flatten(1)[:, : self.columns]

    def rows_at(self, indices: Tensor) -> Tensor:
        rows = self.mapped(functools.partial(torch.index_select, dim=0, index=indices.reshape(-1))).expanded()
        return rows.reshape(*indices.shape, self.columns).contiguous()

    def for_go(self) -> list[Tensor]:
        return [self.levels, self.scales, *([] if self.zeros is None else [self.zeros.float()])]


def _padded(count: int, step: int) -> int:
    return count + -count % step


class Product:
    """x times a matrix, or its transpose. No more than a panel of that is ever expanded."""

    def __init__(self, settings: Settings, kernels: dict[bytes, native.Kernel], handed_out: bool) -> None:
        self._settings = settings
        self._handed_out = handed_out
        text = msgspec.json.encode(settings)
        self._multiply, self._expand = (
            kernels.setdefault(name.encode() + text, native.Kernel(name, text))
            for name in ("packed_product", "expansion")
        )

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        depth, width = len(matrix.levels), matrix.columns
        if self._settings.transposed:
            depth, width = width, depth
        if x.shape[-1] != depth:
            raise ValueError(f"rows of {x.shape[-1]} elements cannot be multiplied by a matrix of {depth} x {width}")
        rows = x.reshape(-1, depth)
        is_for_go = self._settings.native and x.is_cpu
        in_go = is_for_go and native.is_usable()
        shape = (len(rows), width)
        y = (
            arena.empty(shape, x.dtype, handed_out=self._handed_out)
            if in_go or arena.is_open()
            else rows.new_empty(shape)
        )
        if not (in_go and self._multiply.run((*matrix.for_go(), rows, y))):
            if is_for_go:
                fallbacks.count("packed_product")
            self._in_panels(y, rows, matrix, in_go)
        return y.view(*x.shape[:-1], width)

    def _in_panels(self, y: Tensor, x: Tensor, matrix: Matrix, in_go: bool) -> None:
        """Each panel gives some whole columns of the result, so that is rounded only once."""
        transposed, (depth, width) = self._settings.transposed, (x.shape[1], y.shape[1])
        elements = self._settings.panel_elements
        keeps_groups = _BLOCK if transposed else matrix.column_step
        in_go = in_go and depth * keeps_groups <= max(elements, depth * _BLOCK) and self._go_expands(matrix, x.dtype)
        panels = -(-depth * width * (1 if in_go else _PORTABLE_SHARE) // elements)
        wanted = -(-width // panels)
        step = _padded(wanted, keeps_groups if in_go or keeps_groups <= wanted // 2 else _BLOCK)
        room = torch.empty(depth * min(step, width), dtype=x.dtype, device=x.device) if in_go else None
        for start in range(0, width, step):
            end = min(start + step, width)
            part = matrix.row_range(start, end) if transposed else matrix.column_range(start, end)
            panel = self._expanded(part, x.dtype, room)
            y[:, start:end] = torch.mm(x, panel.t() if transposed else panel)
            del part, panel

    def _go_expands(self, matrix: Matrix, dtype: torch.dtype) -> bool:
        row = torch.empty(1, matrix.columns, dtype=dtype, device="cpu")
        return self._run_expansion(matrix.row_range(0, 1), row)

    def _run_expansion(self, matrix: Matrix, elements: Tensor) -> bool:
        is_done = self._expand.run((*matrix.for_go(), elements))
        if not is_done:
            fallbacks.count("expansion")
        return is_done

    def _expanded(self, part: Matrix, dtype: torch.dtype, room: Tensor | None) -> Tensor:
        if room is not None:
            panel = room[: len(part.levels) * part.columns].view(-1, part.columns)
            if self._run_expansion(part, panel):
                return panel
        return part.expanded().to(dtype)


def kernel_for(step: Step, kernels: dict[bytes, native.Kernel]) -> Callable[..., Tensor]:
    settings = msgspec.json.decode(step.settings, type=Settings)
    dtype = tensors.dtype_named(step.dtypes[0])

    def look_up(indices: Tensor, matrix: Matrix) -> Tensor:
        return matrix.rows_at(indices).to(dtype)

    work = Product(settings, kernels, bool(step.handed_out)) if step.kernel == "packed_product" else look_up

    def call(first: Tensor, levels: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        return work(first, Matrix(levels, scales, zeros, settings.bits, settings.group, settings.columns))

    return call
