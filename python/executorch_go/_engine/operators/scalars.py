"""Operators that give a number. They use Python's arithmetic, as the eager model did."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch


def _multiply(a: float, b: float) -> float:
    product = a * b
    # Python's integers would otherwise grow without bound in a damaged loop.
    if isinstance(product, int) and product.bit_length() > 64:
        raise OverflowError(f"{a} * {b} does not fit in 64 bits")
    return product


def _numeric(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*operands: object) -> Any:
        if not all(isinstance(operand, int | float) for operand in operands):
            raise TypeError("its operands must be numbers")
        return function(*operands)

    return checked


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub floordiv truediv mod neg eq ne lt le gt ge".split()},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "mul": _multiply,
    "round": round,
    "sym_max": max,
    "sym_min": min,
    "sym_float": float,
    "sym_int": int,
    "sym_not": operator.not_,
    "sym_ite": lambda condition, yes, no: yes if condition else no,
}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"executorch_prim::{name}.Scalar": _numeric(function) for name, function in _ARITHMETIC.items()},
    "executorch_prim::floordiv.int": _numeric(operator.floordiv),
    "executorch_prim::mod.int": _numeric(operator.mod),
    "aten::sym_size.int": torch.Tensor.size,
    "aten::sym_numel": torch.Tensor.numel,
    "aten::_local_scalar_dense": torch.Tensor.item,
}
