"""The quantized_decomposed operators, composed from ATen.

PyTorch defines only some of them, in a private module, and ExecuTorch defines the rest. Each function takes
the out variant's arguments, and the first result's declared dtype as `result`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FLOAT_EPSILON = torch.finfo(torch.float32).eps


def _quantize(x: Tensor, scale: Any, zero_point: Any, low: int, high: int, result: torch.dtype) -> Tensor:
    return torch.clamp((x.float() * (1.0 / scale)).round() + zero_point, low, high).to(result)


def _dequantize(x: Tensor, scale: Any, zero_point: Any, result: torch.dtype) -> Tensor:
    values = x.to(torch.promote_types(result, torch.float32))
    return torch.mul(values if zero_point is None else values - zero_point, scale).to(result)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _along(values: Tensor | None, axis: int, x: Tensor) -> Tensor | None:
    shape = [1] * x.dim()
    shape[axis] = x.shape[axis]
    return None if values is None else values.reshape(shape)


def _quantize_per_tensor(x: Tensor, scale: Any, zero: Any, low: int, high: int, _: int, *, result: Any) -> Tensor:
    return _quantize(x, _number(scale), _number(zero), low, high, result)


def _dequantize_per_tensor(x: Tensor, scale: Any, zero: Any, *_: object, result: torch.dtype) -> Tensor:
    return _dequantize(x, _number(scale), _number(zero), result)


def _quantize_per_channel(
    x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, _: int, *, result: torch.dtype
) -> Tensor:
    return _quantize(x, _along(scales, axis, x), _along(zeros, axis, x), low, high, result)


def _dequantize_per_channel(x: Tensor, scales: Tensor, zeros: Any, axis: int, *_: object, result: Any) -> Tensor:
    return _dequantize(x, _along(scales, axis, x), _along(zeros, axis, x), result)


def _per_token(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(*x.shape[:-1], 1)


def _quantize_per_token(
    x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, _: int, *, result: Any
) -> Tensor:
    shifted = x * (1.0 / _per_token(scales, x)) + _per_token(zeros, x)
    return shifted.round().clamp(low, high).to(result)


def _dequantize_per_token(x: Tensor, scales: Tensor, zeros: Tensor, *_: object, result: torch.dtype) -> Tensor:
    return _dequantize(x, _per_token(scales, x), _per_token(zeros, x), result)


def _choose(x: Tensor, low: int, high: int, epsilon: float, _: int, *, result: Any) -> tuple[Tensor, Tensor]:
    least, most = x.min().clamp(max=0).float(), x.max().clamp(min=0).float()
    scale = ((most - least) / (high - low)).clamp(min=epsilon)
    return scale.reshape(1), (low - (least / scale).round()).clamp(low, high).reshape(1)


def _choose_per_token(x: Tensor, _: int, *, result: torch.dtype) -> tuple[Tensor, Tensor]:
    low, high = -128, 127
    least, most = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = ((most - least) / (high - low)).clamp(min=_FLOAT_EPSILON)
    least, most = least / scale, most / scale
    zero = torch.where((low + least) + (high + most) > 0, low - least, high - most)
    return scale, zero.clamp(low, high).round()


def _add(a: Tensor, a_scale: float, a_zero: int, *rest: Any, result: torch.dtype) -> Tensor:
    _, _, b, b_scale, b_zero, _, _, scale, zero, low, high = rest
    total = _dequantize(a, a_scale, a_zero, torch.float32) + _dequantize(b, b_scale, b_zero, torch.float32)
    return _quantize(total, scale, zero, low, high, result)


def _dequantize_groups(rows: Tensor, scales: Tensor, zeros: Tensor | None, result: torch.dtype) -> Tensor:
    """Each row has one scale, or one for each group of columns. The last group may be short."""
    groups = scales.shape[1] if scales.dim() == 2 else 1

    def spread(values: Tensor) -> Tensor:
        columns = rows.shape[1]
        return values.reshape(-1, groups).repeat_interleave(-(-columns // groups), 1)[:, :columns]

    return _dequantize(rows, spread(scales), None if zeros is None else spread(zeros), result)


def _unpack(rows: Tensor, bits: int) -> Tensor:
    """4-bit values lie high half first, and 2-bit values low quarter first. Both are stored with a bias."""
    if bits == 8:
        return rows
    shifts = (4, 0) if bits == 4 else (0, 2, 4, 6)
    fields = torch.stack([(rows >> shift) & (2**bits - 1) for shift in shifts], -1)
    return fields.flatten(1).to(torch.int8) - (1 << (bits - 1))


def _embedding(bits: int, weight: Tensor, scales: Tensor, zeros: Tensor | None, *rest: Any, result: Any) -> Tensor:
    indices = rest[2]
    # Only the rows that are looked up are dequantized.
    pick = functools.partial(torch.index_select, dim=0, index=indices.flatten())
    rows = _dequantize_groups(_unpack(pick(weight), bits), pick(scales), None if zeros is None else pick(zeros), result)
    return rows.reshape(*indices.shape, rows.shape[1])


def _mixed_mm(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, *, result: torch.dtype) -> Tensor:
    return x @ _dequantize_groups(weight, scales, zeros, x.dtype)


def _mixed_linear(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, _: object, *, result: Any) -> Tensor:
    return x @ _dequantize_groups(weight, scales, zeros, x.dtype).T


_BY_SHORT_NAME: dict[str, Callable[..., Any]] = {
    "add.out": _add,
    "choose_qparams.Tensor_out": _choose,
    "choose_qparams_per_token_asymmetric.out": _choose_per_token,
    "dequantize_per_channel.out": _dequantize_per_channel,
    "dequantize_per_tensor.out": _dequantize_per_tensor,
    "dequantize_per_tensor.Tensor_out": _dequantize_per_tensor,
    "dequantize_per_token.out": _dequantize_per_token,
    "mixed_linear.out": _mixed_linear,
    "mixed_mm.out": _mixed_mm,
    "quantize_per_channel.out": _quantize_per_channel,
    "quantize_per_tensor.out": _quantize_per_tensor,
    "quantize_per_tensor.Tensor_out": _quantize_per_tensor,
    "quantize_per_token.out": _quantize_per_token,
    **{
        f"embedding_{name}.{overload}": functools.partial(_embedding, bits)
        for name, bits in (("byte", 8), ("4bit", 4), ("2bit", 2))
        for overload in ("out", "dtype_out")
    },
}
OPERATORS = {f"quantized_decomposed::{name}": function for name, function in _BY_SHORT_NAME.items()}
