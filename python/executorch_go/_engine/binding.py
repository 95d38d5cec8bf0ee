"""Turns a plan's steps into Python callables. It decides nothing about aliasing, state or lifetimes."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from executorch_go._engine import guards, operators, ownership, products
from executorch_go._engine.operators import Kernel
from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._files.layout import from_wire
from executorch_go._text import printable

WireStep: TypeAlias = dict[str, Any]
Function: TypeAlias = Callable[..., Any]
# A function, its arguments' getter, the result's slot and dtype, the slots to free, and the plan's step.
# A plain tuple unpacks faster than a named one.
Step: TypeAlias = tuple[Function, Function, int, torch.dtype | None, Sequence[int], WireStep]


class Block(NamedTuple):
    """Steps that run one after another, and the jump that ends them."""

    steps: list[Step]
    jump: WireStep | None
    target: int


# Python bindings that take these operators' positional arguments, at half the cost of a call through torch.ops.
# Each always gives new tensors, or views where the step asks for those, so its results are not checked.
_DIRECT: dict[str, Function] = {
    f"aten::{name}": getattr(torch, name.partition(".")[0].removesuffix("_copy"))
    for name in """_log_softmax.out _softmax.out add.out addmm.out bmm.out cat.out cos.out div.out embedding.out
    exp.out gather.out mean.out mm.out mul.out neg.out permute_copy.out pow.Tensor_Scalar_out relu.out rsqrt.out
    sigmoid.out sin.out slice_scatter.out split_with_sizes_copy.out sub.out sum.IntList_out tanh.out
    where.self_out""".split()
}
_ENUMS: dict[str, dict[int, object]] = {
    "ScalarType": dict(
        enumerate(
            map(
                tensors.dtype_named,
                """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool
                qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 float8_e5m2
                float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64""".split(),
            )
        )
    ),
    "Layout": {0: torch.strided},
    # Strides do not matter inside a plan.
    "MemoryFormat": {0: torch.contiguous_format, **dict.fromkeys((1, 2, 3), torch.preserve_format)},
}


def _getter(slots: Sequence[int]) -> Function:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _gather(*items: object) -> tuple[object, ...]:
    return items


def _gather_within(limit: int, *sizes: int) -> tuple[int, ...]:
    if max(map(abs, sizes)) > limit:
        raise ValueError(f"sizes {list(sizes)} are far past the shapes that it declares")
    return sizes


def _same(value: object) -> object:
    return value


def _append_row(limit: int, stack: Tensor, row: Tensor, number: int) -> tuple[Tensor, Tensor]:
    if number == 0:
        stack = row.new_empty((limit, *row.shape))
    stack[number] = row
    return stack, stack[: number + 1]


def _commit(*tensors: Tensor) -> None:
    # One call, so that Ctrl-C cannot leave some state old and some new.
    torch._foreach_copy_(tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :])


def _checked(check: Function, function: Function) -> Function:
    def call(*arguments: object) -> object:
        check(*arguments)
        return function(*arguments)

    return call


def _with_keywords(function: Function, names: Sequence[str]) -> Function:
    """Passes the last arguments by name."""
    count = len(names)
    return lambda *values: function(*values[:-count], **dict(zip(names, values[-count:], strict=True)))


class Binder:
    """Binds the steps of one plan. It appends slots of its own to the table."""

    def __init__(self, table: list[Any], literals: set[int], kernels: dict[str, Kernel], device: torch.device) -> None:
        self._table, self._literals, self._kernels, self._device = table, literals, kernels, device
        self._scratch = self._new_slot(None)

    def blocks(self, steps: list[WireStep]) -> list[Block]:
        jumps = {position: step for position, step in enumerate(steps) if step["kind"] == "jump"}
        starts = sorted({0, len(steps), *(p + 1 for p in jumps), *(j.get("target", 0) for j in jumps.values())})
        number = {start: index for index, start in enumerate(starts)}
        blocks = []
        for start, end in itertools.pairwise(starts):
            jump = jumps.get(end - 1)
            bound = [item for step in steps[start : end - bool(jump)] for item in self._bind(step)]
            blocks.append(Block(bound, jump, number[jump.get("target", 0)] if jump else 0))
        return blocks

    def _new_slot(self, value: object) -> int:
        self._table.append(value)
        self._literals.add(len(self._table) - 1)
        return len(self._table) - 1

    def _bind(self, step: WireStep) -> list[Step]:
        results, free = step.get("results", ()), step.get("free", ())
        dtypes = [tensors.dtype_named(name) if name else None for name in step.get("dtypes", [""] * len(results))]
        function, arguments = self._function(step, dtypes)
        if len(results) == 1 and not step.get("spread"):
            return [(function, _getter(arguments), results[0], dtypes[0], free, step)]

        # Other steps leave a sequence in the scratch slot, which is then taken apart.
        scratch, part = _getter([self._scratch]), step | {"kind": "part"}
        bound: list[Step] = [(function, _getter(arguments), self._scratch, None, (), step)]
        for position, (slot, dtype) in enumerate(zip(results, dtypes, strict=True)):
            bound.append((functools.partial(_part, position, len(results), dtype), scratch, slot, None, (), part))
        bound[-1] = (*bound[-1][:4], (*free, self._scratch), bound[-1][5])
        return bound

    def _function(self, step: WireStep, dtypes: list[torch.dtype | None]) -> tuple[Function, list[int]]:
        arguments: list[int] = step.get("args", [])
        match step["kind"]:
            case "operator" | "scalar":
                return self._operator(step, self._kernels.get(step["operator"]), dtypes)
            case "alias":
                return self._operator(step, operators.view_form(step["operator"]), dtypes)
            case "reshape":
                return torch.reshape, arguments
            case "list":
                return functools.partial(_gather_within, step["limit"]) if "limit" in step else _gather, arguments
            case "convert":
                return functools.partial(Tensor.to, dtype=dtypes[0], copy=True), arguments
            case "copy" | "dense":
                return _densifier(step["layouts"][0]["dim_order"], copy=step["kind"] == "copy"), arguments
            case "append_row":
                return functools.partial(_append_row, step["limit"]), arguments
            case "commit":
                return _commit, arguments
            case _:
                return _same, arguments

    def _operator(
        self, step: WireStep, kernel: Kernel | None, dtypes: list[torch.dtype | None]
    ) -> tuple[Function, list[int]]:
        name, arguments = step["operator"], list(step.get("args", ()))
        if kernel is None:
            raise _misfit(step, "PyTorch has no such operator")
        values = {"dtype": dtypes[0] if dtypes else None, "device": self._device}
        keywords = {key: values.get(key, values["dtype"]) for key in kernel.options}
        if kernel.parameters is None:
            return functools.partial(kernel.function, **keywords) if keywords else kernel.function, arguments
        if len(arguments) != len(kernel.parameters):
            raise _misfit(step, f"it has {len(arguments)} arguments, and PyTorch's takes {len(kernel.parameters)}")
        if step.get("large") and self._device.type == "cpu":
            return products.KERNELS[name], arguments

        positional, named = self._arrange(step, kernel, keywords)
        function = _DIRECT.get(name, kernel.function)
        if keywords:
            function = functools.partial(function, **keywords)
        if kernel.outs:
            function = self._with_outs(function, kernel.outs, step)
        if named:
            function = _with_keywords(function, list(named))
        if step["kind"] == "operator" and step.get("results") and name not in _DIRECT and not kernel.outs:
            function = ownership.unaliased(function) if name.startswith("aten::") else ownership.copied(function)
        check = guards.range_within(step["limit"]) if "limit" in step else guards.CHECKS.get(name.partition(".")[0])
        return _checked(check, function) if check else function, [*positional, *named.values()]

    def _arrange(self, step: WireStep, kernel: Kernel, keywords: dict[str, Any]) -> tuple[list[int], dict[str, int]]:
        """Sorts a step's slots into positional and named. Literal keyword arguments go into `keywords`."""
        positional: list[int] = []
        named: dict[str, int] = {}
        for parameter, slot in zip(kernel.parameters or (), step.get("args", ()), strict=True):
            if parameter.enum:
                slot = self._enum(step, parameter.enum, slot)
            if not parameter.keyword:
                positional.append(slot)
            elif slot not in self._literals:
                named[parameter.name] = slot
            elif not parameter.has_default or not _identical(self._table[slot], parameter.default):
                keywords[parameter.name] = self._table[slot]
        return positional, named

    def _enum(self, step: WireStep, kind: str, slot: int) -> int:
        """ATen takes any number for a dtype or a layout, and crashes on most."""
        if kind == "Device":
            return self._new_slot(self._device)
        code = self._table[slot]
        if slot not in self._literals or not (code is None or (type(code) is int and code in _ENUMS[kind])):
            raise _misfit(step, f"it gives {code!r} for a {kind}")
        return slot if code is None else self._new_slot(_ENUMS[kind][code])

    def _with_outs(self, function: Function, names: Sequence[str], step: WireStep) -> Function:
        layouts, device = [from_wire(layout) for layout in step.get("layouts", ()) if layout], self._device
        if len(names) not in (1, len(layouts)) or not layouts:
            raise _misfit(step, f"it has {len(layouts)} results, and PyTorch's has {len(names)}")

        def call(*arguments: object, **keywords: object) -> object:
            outs = [tensors.allocate(layout, device) for layout in layouts]
            result = outs if step.get("spread") else outs[0]
            function(*arguments, **keywords, **dict(zip(names, outs if len(names) > 1 else [result], strict=True)))
            return result

        return call


def _identical(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def _part(position: int, count: int, dtype: torch.dtype | None, results: Sequence[Any]) -> object:
    if len(results) != count:
        raise ValueError(f"it gave {len(results)} results, and {count} were declared")
    result = results[position]
    # A gradient that was not asked for is None.
    return result if dtype is None or result is None else result.to(dtype)


def _densifier(dim_order: list[int], *, copy: bool) -> Function:
    if dim_order != sorted(dim_order):
        return functools.partial(tensors.dense, dim_order=dim_order, copy=copy)
    return functools.partial(torch.clone, memory_format=torch.contiguous_format) if copy else Tensor.contiguous


def name_of(step: WireStep) -> str:
    return printable(step.get("operator") or step["kind"])


def describe(step: WireStep) -> str:
    return f"instruction {step['instruction']} ({name_of(step)})"


def _misfit(step: WireStep, reason: str) -> Error:
    return Error(f"{describe(step)}: {reason}", Code.INVALID_PROGRAM)
