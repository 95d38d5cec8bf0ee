"""Reads the schemas of the dispatcher's operators."""

from typing import Any

import torch

from executorch_go import _torch_private

_FACTORY_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory"})


def overloads(namespace: str, name: str) -> dict[str, Any]:
    """The dispatcher's overloads. TorchScript's builtins share their names, and are left out."""
    qualified = f"{namespace}::{name}"
    names = [schema.overload_name for schema in _torch_private.schemas_named(qualified)]
    return {
        overload: getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
        for overload in names
        if _torch_private.has_any_kernel(f"{qualified}.{overload}".rstrip("."))
    }


def is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def arguments(overload: Any) -> list[Any]:
    return list(_torch_private.schema_of(overload).arguments)


def inputs(overload: Any) -> list[Any]:
    return [a for a in arguments(overload) if not (a.kwarg_only and is_written(a))]


def has_outs(overload: Any) -> bool:
    return len(inputs(overload)) < len(arguments(overload))


def enum_of(argument: Any) -> str:
    """The name of an argument's type if a file gives it as a code, and else nothing."""
    name = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    return name if name in ("ScalarType", "Layout", "MemoryFormat", "Device") else ""


def takes_the_same(variant: Any, overload: Any) -> bool:
    """Whether an overload's arguments equal a variant's inputs by name and type, apart from factory options."""
    wanted = [(a.name, str(a.type)) for a in inputs(variant)]
    optional = _FACTORY_OPTIONS - {name for name, _ in wanted}
    return [(a.name, str(a.type)) for a in arguments(overload) if a.name not in optional] == wanted
