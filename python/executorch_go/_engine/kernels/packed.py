"""A quantized matrix as it is stored, and how ATen multiplies by one or looks rows up in it."""

import dataclasses
import functools
import math
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from executorch_go._engine.kernels import native
from executorch_go._engine.steps import fallbacks
from executorch_go._native.messages import PackedSettings, Step

# This many 4-bit levels lie together: the first half in low nibbles, and the rest in high ones.
_BLOCK = 32
# Expanding by PyTorch's kernels takes up to 16 bytes an element, where the plan allows for 2.
_PORTABLE_SHARE = 8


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


class Panels:
    """Multiplies x by a matrix or its transpose with ATen. No more than a panel of that is ever expanded."""

    def __init__(self, settings: PackedSettings, kernels: native.Shared, *, may_use_go: bool) -> None:
        self._settings = settings
        self._expand = kernels["expansion", msgspec.json.encode(settings)]
        self._may_use_go = may_use_go
        self.is_transposed = settings.transposed

    def depth_and_width(self, matrix: Matrix) -> tuple[int, int]:
        """The matrix may be a tile of the one that the settings describe."""
        rows = len(matrix.levels)
        return (matrix.columns, rows) if self.is_transposed else (rows, matrix.columns)

    def multiply(self, y: Tensor, x: Tensor, matrix: Matrix) -> None:
        """Each panel gives some whole columns of y, so that is rounded only once."""
        transposed, (depth, width) = self.is_transposed, self.depth_and_width(matrix)
        elements = self._settings.panel_elements
        in_go = self._may_use_go and native.is_usable()
        keeps_groups = _BLOCK if transposed else matrix.column_step
        in_go = in_go and depth * keeps_groups <= max(elements, depth * _BLOCK) and self._go_expands(matrix, x.dtype)
        panels = -(-depth * width * (1 if in_go else _PORTABLE_SHARE) // elements)
        wanted = -(-width // panels)
        step = _padded(wanted, keeps_groups if in_go or keeps_groups <= wanted // 2 else _BLOCK)
        room = torch.empty(depth * min(step, width), dtype=x.dtype, device=x.device) if in_go else None
        for start in range(0, width, step):
            end = min(start + step, width)
            part = matrix.row_range(start, end) if transposed else matrix.column_range(start, end)
            panel = self.expanded(part, x.dtype, room)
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

    def expanded(self, part: Matrix, dtype: torch.dtype, room: Tensor | None) -> Tensor:
        if room is not None:
            panel = room[: len(part.levels) * part.columns].view(-1, part.columns)
            if self._run_expansion(part, panel):
                return panel
        return part.expanded().to(dtype)


def with_matrix(work: Callable[[Tensor, Matrix], Tensor], settings: PackedSettings) -> Callable[..., Tensor]:
    """Gives a function of a step's arguments, as the pass read_packed lists them."""

    def call(first: Tensor, levels: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        return work(first, Matrix(levels, scales, zeros, settings.bits, settings.group, settings.columns))

    return call


def lookup_for(step: Step) -> Callable[..., Tensor]:
    settings = msgspec.json.decode(step.settings, type=PackedSettings)
    return with_matrix(lambda indices, matrix: matrix.rows_at(indices), settings)
