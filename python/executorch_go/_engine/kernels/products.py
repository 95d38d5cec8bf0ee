"""The kernel "product": a matrix product with a large weight, by whoever the pass choose_products chose."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from executorch_go._engine.kernels import native
from executorch_go._engine.memory import arena
from executorch_go._engine.steps import fallbacks
from executorch_go._files import tensors
from executorch_go._native import go
from executorch_go._native.messages import Message, Step

Provider = Literal["ours", "panels", "aten"]


class _Providers(Message, frozen=True):
    few: Provider
    limit: int
    many: Provider


class _Settings(Message, frozen=True):
    dtype: str
    row_major: _Providers
    transposed: _Providers


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight in float32, for a few rows and a weight that is contiguous or the transpose of a contiguous one."""
    x = x.float().contiguous()
    rows, (depth, width) = x.shape[0], weight.shape
    y = x.new_empty((rows, width))
    go.multiply(
        y=y.data_ptr(),
        x=x.data_ptr(),
        weight=weight.data_ptr(),
        dtype=tensors.name_of(weight.dtype),
        sizes=(rows, depth, width),
        transposed=not weight.is_contiguous(),
        openmp=native.team(),
        threads=torch.get_num_threads(),
    )
    return y


def _is_narrow(weight: Tensor, x: Tensor) -> bool:
    """A weight may come as it is stored, for a product in float32."""
    return x.dtype is torch.float32 and weight.dtype in (torch.bfloat16, torch.float16)


def _widened(weight: Tensor, x: Tensor) -> Tensor:
    return weight.float() if _is_narrow(weight, x) else weight


class _Product:
    def __init__(self, settings: _Settings, panels: native.Kernel, handed_out: bool) -> None:
        self._empty = functools.partial(arena.empty, handed_out=handed_out)
        self._settings = settings
        self._dtype = tensors.dtype_named(settings.dtype)
        self._panels = panels

    def _provider(self, x: Tensor, weight: Tensor) -> Provider:
        is_transposed = weight.stride() == (1, weight.shape[0])
        providers = self._settings.transposed if is_transposed else self._settings.row_major
        return providers.few if x.shape[0] <= providers.limit else providers.many

    def _ours(self, x: Tensor, weight: Tensor, *, is_scaled: bool = False) -> Tensor | None:
        """None if ATen should compute the product in memory of its own."""
        # Go reads through pointers, so operands that are not as a damaged file declared them go to ATen, for its error.
        are_matrices = x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[0] and x.numel() and weight.numel()
        dtypes_fit = x.dtype is self._dtype and (weight.dtype is x.dtype or _is_narrow(weight, x))
        if not (are_matrices and dtypes_fit):
            return None
        provider = self._provider(x, weight)
        if provider == "aten":
            return None
        y = self._in_go(provider, x, weight) if native.is_usable() and not is_scaled else None
        if y is None:
            fallbacks.count("product")
        return y

    def _in_go(self, provider: Provider, x: Tensor, weight: Tensor) -> Tensor | None:
        if provider == "ours":
            is_dense = weight.is_contiguous() or weight.stride() == (1, weight.shape[0])
            return multiply(x, weight) if is_dense else None
        y = self._empty((x.shape[0], weight.shape[1]), x.dtype)
        return y if self._panels.run((x, weight, y)) else None

    def mm(self, x: Tensor, weight: Tensor) -> Tensor:
        y = self._ours(x, weight)
        return torch.mm(x, _widened(weight, x), out=self._room_for(x, weight)) if y is None else y

    def addmm(self, bias: Tensor, x: Tensor, weight: Tensor, beta: Any, alpha: Any) -> Tensor:
        y = self._ours(x, weight, is_scaled=beta != 1 or alpha != 1)
        if y is None:
            return torch.addmm(bias, x, _widened(weight, x), beta=beta, alpha=alpha, out=self._room_for(x, weight))
        return y.add_(bias)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self._ours(x.reshape(-1, x.shape[-1]), weight.t()) if x.numel() else None
        if y is None:
            return torch.nn.functional.linear(x, _widened(weight, x), bias)
        if bias is not None:
            y.add_(bias)
        return y.reshape(*x.shape[:-1], y.shape[1])

    def _room_for(self, x: Tensor, weight: Tensor) -> Tensor | None:
        is_plain = arena.is_open() and x.dim() == weight.dim() == 2
        return self._empty((x.shape[0], weight.shape[1]), x.dtype) if is_plain else None


_BY_OPERATOR: dict[str, Callable[..., Tensor]] = {
    "aten::mm.out": _Product.mm,
    "aten::addmm.out": _Product.addmm,
    "aten::linear.out": _Product.linear,
}


def kernel_for(step: Step, kernels: dict[bytes, native.Kernel]) -> Callable[..., Tensor]:
    panels = kernels.setdefault(b"{}", native.Kernel("panels", b"{}"))
    product = _Product(msgspec.json.decode(step.settings, type=_Settings), panels, bool(step.handed_out))
    return functools.partial(_BY_OPERATOR[step.operator], product)
