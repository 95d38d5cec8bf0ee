"""The kernel "product": a matrix product with a large weight, by whoever the pass choose_products chose."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from executorch_go._files import tensors
from executorch_go._native import go, runtime
from executorch_go._native.messages import Message, Step

Provider = Literal["ours", "onednn", "aten"]


class _Providers(Message, frozen=True):
    few: Provider
    limit: int
    many: Provider


class _Settings(Message, frozen=True):
    dtype: str
    row_major: _Providers
    transposed: _Providers


@functools.cache
def _openmp() -> int:
    """The entry to torch's own OpenMP runtime, whose threads then run our kernels. It is 0 where torch has none."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return (ctypes.cast(entry, ctypes.c_void_p).value or 0) if entry else 0


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight in float32, for a weight that is contiguous or the transpose of a contiguous one."""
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
        openmp=_openmp(),
        threads=torch.get_num_threads(),
    )
    return y


def _is_narrow(weight: Tensor, x: Tensor) -> bool:
    """A weight may come as it is stored, for a product in float32."""
    return x.dtype is torch.float32 and weight.dtype in (torch.bfloat16, torch.float16)


def _widened(weight: Tensor, x: Tensor) -> Tensor:
    return weight.float() if _is_narrow(weight, x) else weight


def _provider(settings: _Settings, x: Tensor, weight: Tensor) -> Provider:
    # Go reads through pointers, so operands that are not as a damaged file declared them go to ATen, for its error.
    are_matrices = x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[0] and x.numel() and weight.numel()
    dtypes_fit = x.dtype is tensors.dtype_named(settings.dtype) and (weight.dtype is x.dtype or _is_narrow(weight, x))
    if not (are_matrices and dtypes_fit and runtime.reachable()):
        return "aten"
    if weight.is_contiguous():
        providers = settings.row_major
    elif weight.stride() == (1, weight.shape[0]):
        providers = settings.transposed
    else:
        return "aten"
    return providers.few if x.shape[0] <= providers.limit else providers.many


def _product(settings: _Settings, x: Tensor, weight: Tensor) -> Tensor | None:
    """None if ATen should compute the product."""
    provider = _provider(settings, x, weight)
    if provider == "onednn" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), _widened(weight, x).T, None, "none", [], "")
        return y
    return multiply(x, weight) if provider == "ours" else None


def _mm(settings: _Settings, x: Tensor, weight: Tensor) -> Tensor:
    y = _product(settings, x, weight)
    return torch.mm(x, _widened(weight, x)) if y is None else y


def _addmm(settings: _Settings, bias: Tensor, x: Tensor, weight: Tensor, beta: Any, alpha: Any) -> Tensor:
    y = _product(settings, x, weight) if beta == 1 == alpha else None
    return torch.addmm(bias, x, _widened(weight, x), beta=beta, alpha=alpha) if y is None else y.add_(bias)


def _linear(settings: _Settings, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _product(settings, x.reshape(-1, x.shape[-1]), weight.t()) if x.numel() else None
    if y is None:
        return torch.nn.functional.linear(x, _widened(weight, x), bias)
    if bias is not None:
        y.add_(bias)
    return y.reshape(*x.shape[:-1], y.shape[1])


_BY_OPERATOR: dict[str, Callable[..., Tensor]] = {
    "aten::mm.out": _mm,
    "aten::addmm.out": _addmm,
    "aten::linear.out": _linear,
}


def kernel_for(step: Step) -> Callable[..., Tensor]:
    return functools.partial(_BY_OPERATOR[step.operator], msgspec.json.decode(step.settings, type=_Settings))
