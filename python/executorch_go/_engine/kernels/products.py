"""The kernel "product": x times a weight, which may be packed. The plan says for which rows Go computes it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from executorch_go._engine.kernels import int8, native, packed, padding, widened
from executorch_go._engine.memory import arena
from executorch_go._engine.steps import fallbacks
from executorch_go._native.messages import ProductSettings, Step

_COLUMN_STEP = 64


def _widened(weight: Tensor, x: Tensor) -> Tensor:
    """A weight may come as it is stored, for a product in float32."""
    return weight.float() if x.dtype is torch.float32 and weight.dtype in (torch.bfloat16, torch.float16) else weight


class Product:
    """Has a method for each operator that the kernel stands for, and one for a packed weight."""

    def __init__(self, settings: ProductSettings, kernels: native.Shared, handed_out: bool) -> None:
        self._choice = settings.choice
        self._kernel = kernels["product", msgspec.json.encode(settings)]
        self._empty = functools.partial(arena.empty, handed_out=handed_out)
        self._int8 = int8.Int8Product(settings.slab_depth, settings.packed, kernels)
        if settings.packed:
            self._panels = packed.Panels(settings.packed, kernels, may_use_go=self._choice.few != "aten")

    def _provider_of(self, rows: int) -> str:
        choice = self._choice
        if rows <= choice.few_rows:
            return choice.few
        return choice.some if choice.some and rows <= choice.some_rows else choice.many

    def _in_go(self, x: Tensor, width: int, weight: Tensor | packed.Matrix, *bias: Tensor) -> Tensor | None:
        """None if ATen should compute the product as it is."""
        provider = self._provider_of(len(x))
        if provider == "aten" or not (x.numel() and width):
            return None
        if native.is_usable():
            y = self._empty((len(x), width), x.dtype)
            if self._multiply(provider, y, x, weight, bias):
                return y
        fallbacks.count("product")
        return None

    def _multiply(
        self, provider: str, y: Tensor, x: Tensor, weight: Tensor | packed.Matrix, bias: Sequence[Tensor]
    ) -> bool:
        if provider == "int8_aten":
            return int8.aten_sums_exactly() and self._int8.multiply(y, x, *self._columns_of(weight), bias)
        if provider != "widened_aten":
            return self._kernel.run((x, *([weight] if isinstance(weight, Tensor) else weight.for_go()), *bias, y))
        if isinstance(weight, Tensor):
            # ATen then says what is wrong.
            if len(weight) != x.shape[1]:
                return False
            widened.multiply(y, x, widened.dense_blocks(weight), 1, bias)
        else:
            widened.multiply(y, x, widened.packed_blocks(weight, self._panels), weight.column_step, bias)
        return True

    def _columns_of(self, weight: Tensor | packed.Matrix) -> tuple[int8.Columns, int]:
        if isinstance(weight, Tensor):
            return lambda start, end: [weight[:, start:end]], _COLUMN_STEP
        if self._panels.is_transposed:
            return lambda start, end: weight.row_range(start, end).for_go(), _COLUMN_STEP
        return lambda start, end: weight.column_range(start, end).for_go(), math.lcm(_COLUMN_STEP, weight.column_step)

    def _dense_in_go(self, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor | None:
        return self._in_go(x, weight.shape[1], weight, *bias) if x.dim() == weight.dim() == 2 else None

    def _room_for(self, x: Tensor, weight: Tensor) -> Tensor | None:
        is_plain = arena.is_open() and x.dim() == weight.dim() == 2
        return self._empty((len(x), weight.shape[1]), x.dtype) if is_plain else None

    def mm(self, x: Tensor, weight: Tensor) -> Tensor:
        y = self._dense_in_go(x, weight)
        return torch.mm(x, _widened(weight, x), out=self._room_for(x, weight)) if y is None else y

    def addmm(self, bias: Tensor, x: Tensor, weight: Tensor, beta: Any, alpha: Any) -> Tensor:
        y = self._dense_in_go(x, weight, bias)
        if y is None:
            return torch.addmm(bias, x, _widened(weight, x), beta=beta, alpha=alpha, out=self._room_for(x, weight))
        return y

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        biases = () if bias is None else (bias,)
        y = self._dense_in_go(x.reshape(-1, x.shape[-1]), weight.t(), *biases) if x.numel() else None
        if y is None:
            return torch.nn.functional.linear(x, _widened(weight, x), bias)
        return y.view(*x.shape[:-1], y.shape[1])

    def times_packed(self, x: Tensor, matrix: packed.Matrix) -> Tensor:
        depth, width = self._panels.depth_and_width(matrix)
        if x.shape[-1] != depth:
            raise ValueError(f"rows of {x.shape[-1]} elements cannot be multiplied by a matrix of {depth} x {width}")
        rows = x.reshape(-1, depth)
        y = self._in_go(rows, width, matrix)
        if y is None:
            shape = (len(rows), width)
            y = self._empty(shape, x.dtype) if arena.is_open() else rows.new_empty(shape)
            self._panels.multiply(y, rows, matrix)
        return y.view(*x.shape[:-1], width)


def kernel_for(step: Step, kernels: native.Shared) -> Callable[..., Tensor]:
    settings = msgspec.json.decode(step.settings, type=ProductSettings)
    multiply = _multiplier(step, settings, kernels)
    return padding.Skipping(multiply, settings.skipping, bool(step.handed_out)) if settings.skipping else multiply


def _multiplier(step: Step, settings: ProductSettings, kernels: native.Shared) -> Callable[..., Tensor]:
    product = Product(settings, kernels, bool(step.handed_out))
    if settings.packed:
        return packed.with_matrix(product.times_packed, settings.packed)
    by_operator: dict[str, Callable[..., Tensor]] = {
        "aten::mm.out": product.mm,
        "aten::addmm.out": product.addmm,
        "aten::linear.out": product.linear,
    }
    return by_operator[step.operator]
