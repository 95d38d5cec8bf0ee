"""Reduces ATen's operators to the core set, which ExecuTorch's runtime has and the planner knows."""

import functools
from collections.abc import Callable, Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._engine.operators import schemas
from executorch_go._recording import instructions
from executorch_go._recording.traced import READS_VALUES, Traced, UnrecordableError

aten = torch.ops.aten

# A graph's values never change, so a copy is the value itself.
IDENTITIES = {aten.alias.default, aten.clone.default, aten.detach.default}
# ExecuTorch's runtime lacks most of these, and zeros will do.
UNINITIALIZED = {
    aten.empty.memory_format,
    aten.empty_permuted.default,
    aten.empty_strided.default,
    aten.new_empty_strided.default,
}
_WITH_A_NUMBER = {
    aten.add.Tensor: aten.add.Scalar,
    aten.sub.Tensor: aten.sub.Scalar,
    aten.mul.Tensor: aten.mul.Scalar,
    aten.div.Tensor: aten.div.Scalar,
    aten.div.Tensor_mode: aten.div.Scalar_mode,
}
_NORMS = {aten.native_layer_norm.default, aten.native_group_norm.default}
# What these give depends on how a tensor lies in memory, which a graph does not say.
_BY_STRIDES = {aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default}


def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """torch's own has no sigmoid, which the planner would share with the forward pass or compute again."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    sigmoid = wide.sigmoid()
    return (gradient.to(wide.dtype) * (sigmoid * (wide * (1 - sigmoid) + 1))).to(x.dtype)


def _in_one_dtype(operator: Any, *operands: Any, **options: Any) -> Any:
    """ATen would convert an operand out of the planner's sight. It takes a single number as it is."""
    dtype = torch.result_type(*operands)
    converted = [each.to(dtype) if isinstance(each, Tensor) and each.dim() else each for each in operands]
    return NotImplemented if all(map(is_, converted, operands)) else operator(*converted, **options)


def _cat_without_empty_parts(parts: list[Tensor], dim: int = 0) -> Any:
    """phi-3 joins the rotated part of a head to an empty rest, which would be a copy."""
    kept = [each for each in parts if each.numel() or each.dtype != parts[0].dtype or each is parts[0]]
    if len(kept) == 1:
        return kept[0].clone()
    return torch.cat(kept, dim) if len(kept) < len(parts) else NotImplemented


def _eye(rows: int, columns: int | None = None, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    """torch's own counts in the narrowest integers that will do, and no kernel counts in uint16."""
    down, across = (torch.arange(size, **options) for size in (rows, rows if columns is None else columns))
    return (down.unsqueeze(1) == across).to(dtype or torch.get_default_dtype())


def _conjugate(x: Tensor) -> Any:
    return NotImplemented if x.is_complex() else x


@functools.cache
def _decompositions() -> Mapping[Any, Callable[..., Any]]:
    ours: dict[Any, Callable[..., Any]] = {
        aten.cat.default: _cat_without_empty_parts,
        aten.conj_physical.default: _conjugate,
        aten.eye.default: _eye,
        aten.eye.m: _eye,
        aten.silu_backward.default: _silu_backward,
    }
    promoting = {operator: functools.partial(_in_one_dtype, operator) for operator in _WITH_A_NUMBER}
    core = dict(torch.export.default_decompositions().items())
    # Its parts take the shift modulo a size, which no polynomial does.
    core.pop(aten.roll.default, None)
    return core | ours | promoting


def decomposed(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls simpler operators in its place, or returns NotImplemented."""
    decomposition = _decompositions().get(operator, operator.decompose if instructions.is_composite(operator) else None)
    results = NotImplemented if decomposition is None else decomposition(*args, **kwargs)
    return _without_wrapped_numbers(operator, args, kwargs) if results is NotImplemented else results


def _without_wrapped_numbers(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """ATen takes a number in the place of a tensor, and a file does not."""
    declared = zip(schemas.arguments(operator), args, strict=False)
    numbers = [position for position, (each, given) in enumerate(declared) if _is_wrapped(each, given)]
    if not numbers:
        return NotImplemented
    if numbers == [1] and operator in _WITH_A_NUMBER:
        return _WITH_A_NUMBER[operator](*args, **kwargs)
    number, other = args[numbers[0]], args[1 - numbers[0]]
    tensor = torch.scalar_tensor(number, dtype=torch.result_type(number, other))
    return operator(*args[: numbers[0]], tensor, *args[numbers[0] + 1 :], **kwargs)


def _is_wrapped(declared: Any, given: object) -> bool:
    return isinstance(declared.type, torch.TensorType) and isinstance(given, int | float)


def on_meta(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives the shapes, strides and dtypes of an operator's results."""
    if _depends_on_values(operator, args):
        raise UnrecordableError(READS_VALUES)
    if operator in _BY_STRIDES:
        raise instructions.unsupported(operator)
    args, kwargs = _torch_private.tree_map_only(Traced, Traced.on_meta, (args, kwargs))
    if any(each.name == "device" and each.kwarg_only for each in schemas.arguments(operator)):
        kwargs["device"] = "meta"
    results = operator(*args, **kwargs)
    if operator in _NORMS and len({each.dtype for each in args if isinstance(each, Tensor)}) == 1:
        # The meta device widens the statistics, as a GPU does. The CPU and ExecuTorch do not.
        return tuple(each.to(args[0].dtype) for each in results)
    return results


def _depends_on_values(operator: Any, args: tuple[Any, ...]) -> bool:
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(operator.tags))
