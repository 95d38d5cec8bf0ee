"""Checks a call's inputs against what the method declares."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from executorch_go._engine.inputs import foreign
from executorch_go._errors import BadTypeError, BadValueError, Code, Error, type_name
from executorch_go._files import memory, tensors
from executorch_go._layout import TensorLayout
from executorch_go._native.messages import Method, Value
from executorch_go._native.values import in_words, literal_of
from executorch_go._text import shaped

_SCALAR_TYPES = {"None": type(None), "Int": int, "Bool": bool, "Double": float, "String": str}
_FLOAT32_EPSILON = 2**-23


def listed(inputs: Any, where: str) -> list[Any]:
    """Takes a sequence, or one bare array. Each array becomes a tensor or NumPy's, over the caller's memory."""
    if not isinstance(inputs, list | tuple) and foreign.is_array(inputs):
        inputs = [inputs]
    if not isinstance(inputs, Sequence) or isinstance(inputs, str):
        raise BadTypeError(f"{where} takes a list or tuple of inputs, not {type_name(inputs)}")
    return [foreign.adopted(given, f"{where}: input {position}") for position, given in enumerate(inputs)]


def checked(method: Method, inputs: list[Any], where: str) -> list[Any]:
    """Makes tensors and Python scalars of what `listed` gives. Tensors are borrowed, whatever their strides."""
    if len(inputs) != len(method.inputs):
        declared = ", ".join(map(in_words, method.inputs))
        raise BadTypeError(f"{where} takes {len(method.inputs)} inputs ({declared}), but got {len(inputs)}")
    return [
        (_tensor if declared.layout else _scalar)(declared, given, f"{where}: input {position}")
        for position, (declared, given) in enumerate(zip(method.inputs, inputs, strict=True))
    ]


def _tensor(declared: Value, given: Any, role: str) -> torch.Tensor:
    layout = declared.layout
    assert layout is not None
    if isinstance(given, np.ndarray | np.generic):
        given = _as_declared(foreign.as_tensor(given, role), layout)
    if not isinstance(given, torch.Tensor):
        raise Error(f"{role} must be a tensor, {in_words(declared)}, but is {type_name(given)}")
    tensors.require_plain(given, role)
    if given.dtype is not tensors.dtype_named(layout.dtype):
        raise BadValueError(
            f"{role} must be {in_words(declared)}, but has another dtype: {shaped(given.dtype, given.shape)}"
        )
    fits = given.shape == layout.sizes
    if not fits and declared.dynamic and given.dim() == len(layout.sizes):
        fits = declared.unbounded or all(size <= bound for size, bound in zip(given.shape, layout.sizes, strict=True))
    if not fits:
        message = f"{role} must be {in_words(declared)}, but has another shape: {shaped(given.dtype, given.shape)}"
        raise BadValueError(message, Code.NOT_SUPPORTED)
    return given.resolve_conj().resolve_neg()


def _as_declared(given: torch.Tensor, layout: TensorLayout) -> torch.Tensor:
    """NumPy has no bfloat16, so ExecuTorch takes its plain bytes."""
    is_raw = layout.dtype == "bfloat16" and given.dtype is torch.uint8 and given.shape == (2 * math.prod(layout.sizes),)
    return tensors.over(given.clone(memory_format=torch.contiguous_format).numpy(), layout) if is_raw else given


def _scalar(declared: Value, given: Any, role: str) -> object:
    if isinstance(given, np.generic | np.ndarray) and given.ndim == 0:
        given = given.item()
    if declared.kind == "Double" and type(given) is int:
        given = float(given)
    if declared.kind == "None" and given is not None:
        # The exporter also declares a string so, and a dynamic int that nothing reads.
        raise Error(f"{role} must be None, but is {type_name(given)}: the program does not read it, so pass None")
    if type(given) is not _SCALAR_TYPES.get(declared.kind):
        raise Error(f"{role} must be {in_words(declared)}, but is {type_name(given)}")
    if not _is_same(given, literal_of(declared)):
        raise Error(
            f"{role} was fixed at {literal_of(declared)!r} when the program was exported, but is {given!r}. "
            "To vary it, export it as a tensor"
        )
    return given


def _is_same(given: Any, traced: Any) -> bool:
    if isinstance(given, float):
        # A number that has been through float32 still counts.
        return math.isclose(given, traced, rel_tol=_FLOAT32_EPSILON) or (math.isnan(given) and math.isnan(traced))
    return bool(given == traced)


def require_writable(given: Any, role: str) -> None:
    """Checks an input that the method writes to, as the caller gave it."""
    if isinstance(given, torch.Tensor):
        strides = given.stride()
        if given.requires_grad and torch.is_grad_enabled():
            raise Error(f"{role} is written to, which autograd cannot follow; detach it", Code.NOT_SUPPORTED)
    elif isinstance(given, np.ndarray) and given.flags.writeable:
        strides = given.strides
    else:
        raise Error(f"{role} is written to, but is read-only; pass a copy")
    if (
        any(stride == 0 and size > 1 for size, stride in zip(given.shape, strides, strict=True))
        and 0 not in given.shape
    ):
        raise Error(f"{role} is written to, but several of its elements share memory; pass a copy")


def write_back(given: Any, used: torch.Tensor) -> None:
    """Passes a write on to the caller's input, if the method was given a copy of it."""
    if given is used:
        return
    if isinstance(given, torch.Tensor):
        given.detach().copy_(used)
    elif used.data_ptr() != memory.address_of(given):
        values = used.view(torch.int16).numpy().view(given.dtype) if used.dtype is torch.bfloat16 else used.numpy()
        np.copyto(given, values)
