"""Sends products with a large weight to the kernels of package matmul, where those are faster than ATen."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from executorch_go import _native

SWITCH = "EXECUTORCH_GO_KERNELS"
_DTYPE_CODES = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}


@functools.cache
def _openmp() -> int:
    """The entry to torch's own OpenMP runtime, whose threads then run our kernels. It is 0 where torch has none."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return (ctypes.cast(entry, ctypes.c_void_p).value or 0) if entry else 0


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight in float32, for a weight that is contiguous or the transpose of a contiguous one."""
    x = x.float().contiguous()
    y = x.new_empty((x.shape[0], weight.shape[1]))
    addresses = y.data_ptr(), x.data_ptr(), weight.data_ptr()
    _native.call("Multiply", *addresses, *_problem(x, weight), _openmp(), torch.get_num_threads())
    return y


def _problem(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    return _DTYPE_CODES[weight.dtype], x.shape[0], *weight.shape, not weight.is_contiguous()


def _product(x: Tensor, weight: Tensor) -> Tensor | None:
    """None if ATen should compute the product, or say what is wrong with it."""
    suits = (
        x.dim() == 2 == weight.dim()
        and x.shape[1] == weight.shape[0]
        and x.dtype is weight.dtype
        and x.dtype in _DTYPE_CODES
        and (weight.is_contiguous() or weight.stride() == (1, weight.shape[0]))
        and os.environ.get(SWITCH) != "0"
        and _native.reachable()
    )
    provider = _native.call("ChooseProvider", *_problem(x, weight)) if suits else "aten"
    if provider == "onednn" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.T, None, "none", [], "")
        return y
    return multiply(x, weight) if provider == "ours" else None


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
