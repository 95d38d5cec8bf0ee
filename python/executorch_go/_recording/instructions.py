"""Says how a .pte writes a call of an ATen operator: as an out variant, with all of its arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from executorch_go import _torch_private
from executorch_go._engine.operators import schemas
from executorch_go._files import tensors
from executorch_go._native.messages import RecordedArgument, RecordedOperation, RecordedResult
from executorch_go._recording import operators
from executorch_go._recording.log import result_of
from executorch_go._recording.traced import Traced, UnrecordableError

_ABSENT = RecordedResult("float32", [], is_absent=True)


def by_name(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in schemas.arguments(operator)]
    return dict(zip(names, args, strict=False)) | kwargs


@functools.cache
def is_view(operator: Any) -> bool:
    returns = _torch_private.schema_of(operator).returns
    return any(each.alias_info is not None and not each.alias_info.is_write for each in returns)


@functools.cache
def is_composite(operator: Any) -> bool:
    return bool(_torch_private.has_kernel_for_key(operator.name(), "CompositeImplicitAutograd"))


@functools.cache
def is_in_place(operator: Any) -> bool:
    return any(map(schemas.is_written, schemas.arguments(operator)))


@functools.cache
def functional_form(operator: Any) -> Any:
    """The operator that returns what an in-place one writes to its first argument."""
    namespace, name = _torch_private.schema_of(operator).name.split("::")
    if name.endswith("_") and torch.Tag.inplace_view not in operator.tags:
        # Operators have names such as add_ and __iand__.
        stem = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
        for candidate in schemas.overloads(namespace, stem).values():
            if not is_in_place(candidate) and schemas.takes_the_same(operator, candidate):
                return candidate
    raise unsupported(operator)


@functools.cache
def _out_variant(operator: Any) -> Any:
    namespace, name = _torch_private.schema_of(operator).name.split("::")
    for candidate in schemas.overloads(namespace, f"{name}_copy" if is_view(operator) else name).values():
        if schemas.has_outs(candidate) and schemas.takes_the_same(candidate, operator):
            return candidate
    raise unsupported(operator)


def unsupported(operator: Any) -> UnrecordableError:
    return UnrecordableError(f"calls {operator}, which an exported graph has no form for")


def operation_of(
    operator: Any, given: dict[str, Any], results: Sequence[torch.Tensor | None]
) -> tuple[RecordedOperation, list[Traced]]:
    """Also lists the tensors that it reads."""
    # Ours need no out variant to be registered, since only our engine runs them.
    is_ours = operator.namespace == operators.NAMESPACE
    variant = operator if is_ours else _out_variant(operator)
    values = [(each, given.get(each.name, each.default_value)) for each in schemas.inputs(variant)]
    operation = RecordedOperation(
        role="computed",
        name=f"{operator.name()}.out" if is_ours else variant.name(),
        arguments=[_argument(declared, value) for declared, value in values],
        results=[_ABSENT if each is None else result_of(each.shape, each.dtype) for each in results],
        has_list_out=isinstance(schemas.arguments(variant)[-1].type, torch.ListType),
    )
    operands = _torch_private.tree_leaves([value for _, value in values])
    return operation, [each for each in operands if isinstance(each, Traced)]


def _argument(declared: Any, value: Any) -> RecordedArgument:
    # A file's tensors are all dense, and on one device.
    if value is None or schemas.enum_of(declared) in ("Layout", "MemoryFormat", "Device"):
        return RecordedArgument("none")
    match value:
        case Traced():
            return RecordedArgument("tensor")
        case bool():
            return RecordedArgument("bool", bools=(value,))
        case int():
            return RecordedArgument("int", ints=(value,))
        case float():
            return RecordedArgument("float", texts=(repr(value),))
        case str():
            return RecordedArgument("text", texts=(value,))
        case torch.dtype():
            return RecordedArgument("dtype", texts=(tensors.name_of(value),))
        case list() | tuple():
            return _list(str(declared.type), value)
    raise UnrecordableError(f"passes a {type(value).__name__} to an operator, which an exported graph has no form for")


def _list(declared: str, members: Sequence[Any]) -> RecordedArgument:
    if "Tensor" in declared:
        present = tuple(each is not None for each in members)
        return RecordedArgument("optional tensors" if "Optional[Tensor]" in declared else "tensors", bools=present)
    if "bool" in declared:
        return RecordedArgument("bools", bools=tuple(members))
    if "float" in declared:
        return RecordedArgument("floats", texts=tuple(map(repr, members)))
    return RecordedArgument("ints", ints=tuple(members))
