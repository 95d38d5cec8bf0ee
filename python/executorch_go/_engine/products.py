"""Sends products with a large weight to the kernels of package matmul, where those are faster than ATen."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from executorch_go import _native

SWITCH = "EXECUTORCH_GO_KERNELS"
_DTYPE_CODES = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}


def _product(x: Tensor, weight: Tensor) -> Tensor | None:
    """x @ weight in float32, or None if ATen should compute it."""
    if not (x.dim() == 2 == weight.dim() and x.dtype is weight.dtype and x.shape[1] == weight.shape[0]):
        return None
    code, (rows, depth), width = _DTYPE_CODES.get(x.dtype), x.shape, weight.shape[1]
    transposed = weight.stride() == (1, depth)
    if code is None or not (transposed or weight.is_contiguous()) or not _native.reachable():
        return None
    if os.environ.get(SWITCH) == "0" or not _native.call("ProductSuits", code, rows, depth, width, transposed):
        return None
    x = x.float().contiguous()
    y = x.new_empty((rows, width))
    addresses = y.data_ptr(), x.data_ptr(), weight.data_ptr()
    _native.call("Multiply", *addresses, code, rows, depth, width, transposed, torch.get_num_threads())
    return y


def _mm(x: Tensor, weight: Tensor) -> Tensor:
    y = _product(x, weight)
    return torch.mm(x, weight) if y is None else y


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, beta: Any, alpha: Any) -> Tensor:
    y = _product(x, weight) if beta == 1 == alpha else None
    return torch.addmm(bias, x, weight, beta=beta, alpha=alpha) if y is None else y.add_(bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _product(x.reshape(-1, x.shape[-1]), weight.t()) if x.numel() else None
    if y is None:
        return torch.nn.functional.linear(x, weight, bias)
    return (y if bias is None else y.add_(bias)).reshape(*x.shape[:-1], y.shape[1])


# The step loop rounds a float32 result to the declared dtype.
KERNELS: dict[str, Callable[..., Tensor]] = {
    "aten::mm.out": _mm,
    "aten::addmm.out": _addmm,
    "aten::linear.out": _linear,
}
