"""Checks for ATen kernels that trust their arguments, and would otherwise end the process.

Each check takes the operator's arguments and raises ValueError.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _indices_within(indices: Tensor, count: int) -> None:
    if indices.numel():
        low, high = (int(bound) for bound in torch.aminmax(indices))
        if low < -1 or high >= count:
            raise ValueError(f"its indices, {low} to {high}, lie outside a plane of {count} elements")


def _max_pool_backward(dimensions: int) -> Callable[..., None]:
    def check(gradient: Tensor, x: Tensor, *rest: Any) -> None:
        if rest[-1].shape != gradient.shape or rest[-1].dtype is not torch.int64:
            raise ValueError("its indices do not match its gradient")
        _indices_within(rest[-1], x.shape[-dimensions:].numel())

    return check


def _per_channel(x: Tensor, *vectors: object) -> None:
    for vector in vectors:
        if isinstance(vector, Tensor) and vector.shape != x.shape[1:2]:
            raise ValueError(f"a vector of shape {list(vector.shape)} does not fit an input of {list(x.shape)}")
    if x.dim() < 2 or not x.shape[1]:
        raise ValueError("its input has no channels")


def _batch_norm(x: Tensor, weight: object, bias: object, *rest: object) -> None:
    _per_channel(x, weight, bias, *rest)
    has_statistics = isinstance(rest[0], Tensor) and isinstance(rest[1], Tensor)
    if not has_statistics and True not in [flag for flag in rest if isinstance(flag, bool)]:
        raise ValueError("it needs running statistics outside training")


def _group_norm(x: Tensor, weight: object, bias: object, batch: int, channels: int, area: int, *rest: Any) -> None:
    _per_channel(x, weight, bias)
    if (batch, channels, area) != (*x.shape[:2], x.shape[2:].numel()) or rest[0] < 1:
        raise ValueError(f"its sizes do not describe an input of {list(x.shape)}")


def _fourier(x: Tensor, dims: Sequence[int], *_: object) -> None:
    if not dims or len(set(dims)) != len(dims) or not all(0 <= dim < x.dim() for dim in dims):
        raise ValueError(f"dimensions {list(dims)} do not fit an input of {list(x.shape)}")


def _inverse_real_fourier(x: Tensor, dims: Sequence[int], _: int, length: int) -> None:
    _fourier(x, dims)
    if length < 1 or x.shape[dims[-1]] < length // 2 + 1:
        raise ValueError(f"an input of {list(x.shape)} cannot give {length} values")


def _convolution_steps(stride: Sequence[int], dilation: Sequence[int], groups: int) -> None:
    if not stride or not dilation or min(*stride, *dilation, groups) < 1:
        raise ValueError("its stride, dilation and groups must be positive")


def _convolution(x: Tensor, weight: Tensor, _: object, stride: Any, padding: Any, dilation: Any, *rest: Any) -> None:
    _convolution_steps(stride, dilation, rest[2])
    if not weight.numel():
        raise ValueError("its weight is empty")


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> None:
    _, stride, padding, dilation, transposed, extra, groups, _ = rest
    _convolution(x, weight, None, stride, padding, dilation, transposed, extra, groups)
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    if gradient.dim() != x.dim() or gradient.shape[:2] != (x.shape[0], channels):
        raise ValueError(f"a gradient of {list(gradient.shape)} does not fit its input and weight")


def _shuffle(x: Tensor, factor: int) -> None:
    if not 0 < factor < 2**16:
        raise ValueError(f"its factor is {factor}")


CHECKS: dict[str, Callable[..., None]] = {
    "aten::max_pool2d_with_indices_backward": _max_pool_backward(2),
    "aten::max_pool3d_with_indices_backward": _max_pool_backward(3),
    "aten::adaptive_max_pool2d_backward": _max_pool_backward(2),
    "aten::adaptive_max_pool3d_backward": _max_pool_backward(3),
    "aten::native_batch_norm": _batch_norm,
    "aten::_native_batch_norm_legit": _batch_norm,
    "aten::_native_batch_norm_legit_functional": _batch_norm,
    "aten::_native_batch_norm_legit_no_training": _batch_norm,
    "aten::native_group_norm": _group_norm,
    "aten::_fft_r2c": _fourier,
    "aten::_fft_c2c": _fourier,
    "aten::_fft_c2r": _inverse_real_fourier,
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    "aten::pixel_shuffle": _shuffle,
    "aten::pixel_unshuffle": _shuffle,
}


def range_within(limit: int) -> Callable[..., None]:
    """Checks arange's length, which its arguments give only indirectly."""

    def check(*bounds: float) -> None:
        start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if step and (end - start) / step > limit:
            raise ValueError(f"a range from {start} to {end} is far past the shape that it declares")

    return check
