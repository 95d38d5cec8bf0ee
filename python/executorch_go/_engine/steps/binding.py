"""Turns a plan's steps into Python callables. It decides nothing about aliasing, state or lifetimes."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from executorch_go._engine.operators import guards, lookup, ownership
from executorch_go._engine.operators.lookup import Kernel
from executorch_go._engine.steps import builtin_steps
from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._native import go
from executorch_go._native.messages import Step, Steps
from executorch_go._native.values import literal_of
from executorch_go._text import printable

Function: TypeAlias = Callable[..., Any]


@dataclasses.dataclass(slots=True)
class Call:
    """One call of the step loop."""

    function: Function
    # Takes the slot table, and gives the function's arguments.
    arguments: Function
    # A slice takes a list of results.
    result: int | slice
    # What the result is converted to, if it is a tensor of another dtype.
    dtype: torch.dtype | None
    free: Sequence[int]
    step: Step


@dataclasses.dataclass(slots=True)
class Block:
    """Calls that run one after another, and the jump that ends them."""

    calls: list[Call]
    jump: Step | None
    # The number of the block that the jump goes to.
    target: int


# Python bindings that take these operators' positional arguments, at half the cost of a call through torch.ops.
_DIRECT: dict[str, Function] = {
    f"aten::{name}": getattr(torch, name.partition(".")[0].removesuffix("_copy"))
    for name in """_log_softmax.out _softmax.out add.out addmm.out bmm.out cat.out cos.out div.out embedding.out
    exp.out gather.out mean.out mm.out mul.out neg.out permute_copy.out pow.Tensor_Scalar_out relu.out rsqrt.out
    sigmoid.out sin.out slice_scatter.out split_with_sizes_copy.out sub.out sum.IntList_out tanh.out
    where.self_out""".split()
}


@functools.cache
def _enum_members(kind: str) -> Sequence[object]:
    """What each code of a file stands for."""
    if kind == "ScalarType":
        return [tensors.dtype_named(dtype.name) for dtype in go.tables().dtypes]
    if kind == "Layout":
        return [torch.strided]
    # A memory format, which does not matter inside a plan.
    return [torch.contiguous_format, *[torch.preserve_format] * 3]


def _getter(slots: Sequence[int]) -> Function:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    # With fewer indices, itemgetter would not give a sequence.
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _fills_a_range(step: Step) -> bool:
    """Only a kernel with an inner plan is sure to give just the results that are declared."""
    return bool(step.inner) and step.results == tuple(range(step.results[0], step.results[-1] + 1))


def _checked(check: Function, function: Function) -> Function:
    def call(*arguments: object) -> object:
        check(*arguments)
        return function(*arguments)

    return call


def _with_keywords(function: Function, names: Sequence[str]) -> Function:
    """Passes the last arguments by name."""
    count = len(names)
    return lambda *values: function(*values[:-count], **dict(zip(names, values[-count:], strict=True)))


@dataclasses.dataclass
class _Arguments:
    """A step's arguments, sorted as its kernel takes them."""

    positional: list[int] = dataclasses.field(default_factory=list)
    # Keyword arguments: the slots of those that are computed, and the values of the rest.
    computed: dict[str, int] = dataclasses.field(default_factory=dict)
    known: dict[str, object] = dataclasses.field(default_factory=dict)


class Binder:
    """Binds the steps of one plan."""

    def __init__(self, plan: Steps, device: torch.device, own_kernel: Callable[[Step], Function]) -> None:
        # Holds the plan's literals, and any that binding adds.
        self.table: list[Any] = [None] * plan.slot_count
        for literal in plan.literals:
            self.table[literal.slot] = literal_of(literal)
        self._literals = {literal.slot for literal in plan.literals}
        self._device = device
        self._own_kernel = own_kernel
        self._scratch = self._new_slot(None)
        self._kernels: dict[str, Kernel | None] = {}

    def blocks(self, steps: list[Step]) -> list[Block]:
        starts = {0, len(steps)}
        for position, step in enumerate(steps):
            if step.kind == "jump":
                starts |= {position + 1, step.target}
        number_at = {start: number for number, start in enumerate(sorted(starts))}

        blocks = []
        for start, end in itertools.pairwise(number_at):
            jump = steps[end - 1] if steps[end - 1].kind == "jump" else None
            calls = [call for step in steps[start:end] if step is not jump for call in self._calls(step)]
            blocks.append(Block(calls, jump, number_at[jump.target] if jump else 0))
        return blocks

    def _new_slot(self, value: object) -> int:
        self.table.append(value)
        self._literals.add(len(self.table) - 1)
        return len(self.table) - 1

    def _calls(self, step: Step) -> list[Call]:
        dtypes = [tensors.dtype_named(name) if name else None for name in step.dtypes] or [None] * len(step.results)
        function, slots = self._function(step, dtypes[0] if dtypes else None)
        if len(step.results) == 1 and not step.spread:
            return [Call(function, _getter(slots), step.results[0], dtypes[0], step.free, step)]

        if _fills_a_range(step):
            return [Call(function, _getter(slots), slice(step.results[0], step.results[-1] + 1), None, step.free, step)]

        # Other steps leave a sequence in the scratch slot, which is then taken apart.
        calls = [Call(function, _getter(slots), self._scratch, None, (), step)]
        taking = Step("part", step.instruction, step.operator)
        for position, (result, dtype) in enumerate(zip(step.results, dtypes, strict=True)):
            take = functools.partial(builtin_steps.part, position, len(step.results), dtype)
            calls.append(Call(take, _getter([self._scratch]), result, None, (), taking))
        calls[-1].free = (*step.free, self._scratch)
        return calls

    def _function(self, step: Step, dtype: torch.dtype | None) -> tuple[Function, Sequence[int]]:
        """Returns a function, and the slots of its arguments."""
        match step.kind:
            case "operator" | "scalar":
                if step.operator not in self._kernels:
                    self._kernels[step.operator] = lookup.find(step.operator, self._device.type)
                return self._operator(step, self._kernels[step.operator], dtype)
            case "alias":
                return self._operator(step, lookup.view_form(step.operator), dtype)
            case "kernel":
                return self._own_kernel(step), step.args
            case _:
                return builtin_steps.function_for(step, dtype), step.args

    def _operator(self, step: Step, kernel: Kernel | None, dtype: torch.dtype | None) -> tuple[Function, Sequence[int]]:
        if kernel is None:
            raise _misfit(step, "PyTorch has no such operator")
        arguments = self._arrange(step, kernel)
        for option in kernel.options:
            arguments.known[option] = self._device if option == "device" else dtype

        function = _DIRECT.get(step.operator, kernel.function)
        if arguments.known:
            function = functools.partial(function, **arguments.known)
        if kernel.outs:
            function = self._with_outs(function, kernel.outs, step)
        if arguments.computed:
            function = _with_keywords(function, list(arguments.computed))
        if step.copies and step.results and not kernel.outs:
            function = ownership.copied(function) if step.copies == "all" else ownership.unaliased(function)
        check = guards.range_within(step.limit) if step.limit else guards.CHECKS.get(step.operator.partition(".")[0])
        if check:
            function = _checked(check, function)
        return function, [*arguments.positional, *arguments.computed.values()]

    def _arrange(self, step: Step, kernel: Kernel) -> _Arguments:
        if kernel.parameters is None:
            return _Arguments(list(step.args))
        if len(step.args) != len(kernel.parameters):
            raise _misfit(step, f"it has {len(step.args)} arguments, and PyTorch's takes {len(kernel.parameters)}")
        arguments = _Arguments()
        for parameter, given in zip(kernel.parameters, step.args, strict=True):
            slot = self._enum(step, parameter.enum, given) if parameter.enum else given
            if not parameter.keyword:
                arguments.positional.append(slot)
            elif slot not in self._literals:
                arguments.computed[parameter.name] = slot
            elif not parameter.is_default(self.table[slot]):
                arguments.known[parameter.name] = self.table[slot]
        return arguments

    def _enum(self, step: Step, kind: str, slot: int) -> int:
        """ATen takes any number for a dtype or a layout, and crashes on most."""
        if kind == "Device":
            return self._new_slot(self._device)
        code, members = self.table[slot], _enum_members(kind)
        if slot in self._literals and code is None:
            return slot
        if type(code) is not int or not 0 <= code < len(members):
            raise _misfit(step, f"it gives {code!r} for a {kind}")
        return self._new_slot(members[code])

    def _with_outs(self, function: Function, names: Sequence[str], step: Step) -> Function:
        layouts = [layout for layout in step.layouts if layout]
        device = self._device
        if len(names) not in (1, len(layouts)) or not layouts:
            raise _misfit(step, f"it has {len(layouts)} results, and PyTorch's has {len(names)}")

        def call(*arguments: object, **keywords: object) -> object:
            outs = [tensors.allocate(layout, device) for layout in layouts]
            result = outs if step.spread else outs[0]
            function(*arguments, **keywords, **dict(zip(names, outs if len(names) > 1 else [result], strict=True)))
            return result

        return call


def name_of(step: Step) -> str:
    return printable(step.operator or step.kernel or step.kind)


def describe(step: Step) -> str:
    return f"instruction {step.instruction} ({name_of(step)})"


def _misfit(step: Step, reason: str) -> Error:
    return Error(f"{describe(step)}: {reason}", Code.INVALID_PROGRAM)
