"""Finds the PyTorch kernel for an operator that a file names. Names are looked up, never evaluated.

A file names an out variant, such as aten::add.out, and a step wants the form that allocates its own result. That is the
overload with a kernel for the device and the same arguments, but for dtype, layout, device and pinning. If PyTorch
lacks the out variant, it is the overload of that name without `out`. If it has nothing else, the out variant is called.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from executorch_go import _torch_private
from executorch_go._engine.operators import experts, llm, quantized, recurrence, scalars, schemas
from executorch_go._native import go

INCOMING_GRADIENT = "executorch_go::incoming_gradient.out"
_NAME = re.compile(r"(\w+)::(\w+)(?:\.(\w+))?", re.ASCII)
_COMPOSITE_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    # The name of the parameter's type if the file gives it as a code, and else empty.
    enum: str
    keyword: bool
    has_default: bool
    default: object

    def is_default(self, value: object) -> bool:
        return self.has_default and type(value) is type(self.default) and value == self.default


@dataclasses.dataclass(frozen=True)
class Kernel:
    """How to call an operator with the arguments of its out variant, less the outs."""

    function: Callable[..., Any]
    # None for a function of ours, which takes every argument by position.
    parameters: tuple[Parameter, ...] | None = None
    writes: tuple[int, ...] = ()
    # Keyword arguments that say what to make: "dtype", "device", or our own "result".
    options: frozenset[str] = frozenset()
    # The names of out arguments that must be allocated, because only the out variant has a kernel.
    outs: tuple[str, ...] = ()


def _empty_dim_order(sizes: list[int], _: object, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(sizes, dtype=dtype, device=device)


def _without_a_gradient(_: torch.Tensor) -> None:
    raise ValueError("it waits for a gradient, and this call can be given none")


_OURS = {
    INCOMING_GRADIENT: Kernel(_without_a_gradient),
    **{
        name: Kernel(function)
        for name, function in (scalars.OPERATORS | experts.OPERATORS | recurrence.OPERATORS).items()
    },
    **{name: Kernel(function, writes=llm.WRITES.get(name, ())) for name, function in llm.OPERATORS.items()},
    **{name: Kernel(function, options=frozenset({"result"})) for name, function in quantized.OPERATORS.items()},
    "dim_order_ops::_empty_dim_order.out": Kernel(_empty_dim_order, options=frozenset({"dtype", "device"})),
}
# By operator and type of device.
_found: dict[tuple[str, str], Kernel] = {}


def _is_implemented(overload: Any, device_type: str) -> bool:
    keys = [_torch_private.dispatch_key_of_device(device_type), *_COMPOSITE_KEYS]
    if device_type not in ("cpu", "cuda", "meta"):
        # Other backends can fall back on the CPU's kernel.
        keys.append("CPU")
    return any(_torch_private.has_kernel_for_key(overload.name(), key) for key in keys)


def _kernel(overload: Any, arguments: list[Any], **extra: Any) -> Kernel:
    declared = {a.name: a for a in schemas.arguments(overload)}
    parameters = tuple(
        Parameter(a.name, schemas.enum_of(a), a.kwarg_only, a.has_default_value(), a.default_value)
        for a in (declared[argument.name] for argument in arguments)
    )
    return Kernel(
        _torch_private.function_of(overload),
        parameters,
        writes=tuple(position for position, argument in enumerate(arguments) if schemas.is_written(argument)),
        options=frozenset({"dtype", "device"}.intersection(declared) - {parameter.name for parameter in parameters}),
        **extra,
    )


def _functional_form(out_variant: Any, candidates: Iterable[Any], device_type: str) -> Kernel | None:
    for overload in sorted(candidates, key=lambda candidate: len(schemas.arguments(candidate))):
        if schemas.takes_the_same(out_variant, overload) and _is_implemented(overload, device_type):
            return _kernel(overload, schemas.inputs(out_variant))
    return None


def _by_name_alone(overload: str, functional: dict[str, Any], device_type: str) -> Kernel | None:
    """For an out variant that is not registered: the functional overload of the same name, less "out"."""
    words = overload.lower().split("_")
    stem = "_".join(word for word in words if word != "out")
    for name, candidate in functional.items():
        if "out" in words and name.lower() == stem and _is_implemented(candidate, device_type):
            return _kernel(candidate, schemas.inputs(candidate))
    return None


def _search(operator: str, device_type: str) -> Kernel | None:
    parts = _NAME.fullmatch(operator)
    if parts is None or re.match(go.tables().refused_operators, operator):
        return None
    namespace, name, overload = parts.groups(default="")
    overloads = schemas.overloads(namespace, name)
    functional = {key: candidate for key, candidate in overloads.items() if not schemas.has_outs(candidate)}
    named = overloads.get("" if overload == "default" else overload)
    if named is None:
        return _by_name_alone(overload, functional, device_type)
    kernel = _functional_form(named, functional.values(), device_type) if schemas.has_outs(named) else None
    if kernel is None and _is_implemented(named, device_type):
        outs = tuple(argument.name for argument in schemas.arguments(named)[len(schemas.inputs(named)) :])
        return _kernel(named, schemas.inputs(named), outs=outs)
    return kernel


def find(operator: str, device_type: str = "cpu") -> Kernel | None:
    # A failure is not remembered, and nor is a user's operator: it may yet be registered, or registered anew.
    kernel = _OURS.get(operator) or _found.get((operator, device_type)) or _search(operator, device_type)
    if kernel is not None and operator.startswith("aten::"):
        _found[operator, device_type] = kernel
    return kernel


@functools.cache
def view_form(operator: str) -> Kernel | None:
    """The operator that views what a `*_copy` operator copies."""
    name, _, overload = operator.removeprefix("aten::").partition(".")
    out_variant = schemas.overloads("aten", name).get(overload)
    views = schemas.overloads("aten", name.removesuffix("_copy")).values()
    # Every device has the views that the CPU has.
    return out_variant and _functional_form(out_variant, views, "cpu")


def _needing_no_kernel() -> set[str]:
    return {name for name, operator in go.tables().common_operators.items() if not operator.needs_kernel}


def missing(operators: Iterable[str], device_type: str = "cpu") -> list[str]:
    return sorted(name for name in set(operators) - _needing_no_kernel() if find(name, device_type) is None)


def all_names() -> list[str]:
    """Every out variant and in-place operator that can run now."""
    names = {*_needing_no_kernel(), *_OURS}
    for name in _torch_private.all_operator_names():
        kernel = find(name)
        if kernel and (kernel.writes or schemas.has_outs(_overload_named(name))):
            names.add(name)
    return sorted(names)


def _overload_named(operator: str) -> Any:
    qualified, _, overload = operator.partition(".")
    namespace, _, name = qualified.partition("::")
    return schemas.overloads(namespace, name)[overload]
