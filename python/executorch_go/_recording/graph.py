"""Records the operators of both passes, as a graph in which nothing is written in place."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._engine.operators.lookup import INCOMING_GRADIENT
from executorch_go._native.messages import RecordedArgument, RecordedOperation, RecordedRole, RecordedStep
from executorch_go._recording import instructions, primitives, writes
from executorch_go._recording.log import Log, result_of
from executorch_go._recording.traced import KEEPS_STATE, Form, Traced, UnrecordableError, View

aten = torch.ops.aten


class Expansion(NamedTuple):
    """The steps that a call stands for. Its first values are the call's tensors."""

    steps: list[RecordedStep]
    # The form and the value of each tensor that the call returns, in the place of that tensor.
    results: Any


class _Result(NamedTuple):
    form: Form
    value: int


class Graph(_torch_private.TorchDispatchMode):
    def __init__(self, log: Log, expansions: dict[Hashable, Expansion]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._log = log
        # Layers repeat, so nearly every call has been seen before. Working one out takes a hundred times as long.
        self._expansions = expansions
        self._stored: dict[Tensor, Traced] = {}
        self._value_count = 0
        self.steps: list[RecordedStep] = []

    def declare(self, role: RecordedRole, name: str, form: Form) -> Traced:
        operation = RecordedOperation(role, name, [], [result_of(form.sizes, form.dtype)])
        return Traced.make(form, self, self._add(self._log.add(operation), [])[0])

    def traced(self, tensor: Tensor, role: RecordedRole = "constant") -> Traced:
        """A real tensor is declared when it is first used."""
        if isinstance(tensor, Traced):
            if tensor.graph is not self:
                raise UnrecordableError(KEEPS_STATE)
            return tensor
        if tensor not in self._stored:
            declared, key = self._as_stored(tensor, role)
            if declared.form.dtype != tensor.dtype:
                declared = self._compute(aten._to_copy.default, (declared,), {"dtype": tensor.dtype})
            declared.memory.name = key
            declared.memory.is_frozen = not tensor.requires_grad
            self._stored[tensor] = declared
        return self._stored[tensor]

    def _as_stored(self, tensor: Tensor, role: RecordedRole) -> tuple[Traced, str]:
        if parts := self._log.keys.parts_of(tensor):
            joined = self._compute(aten.cat.default, (parts,), {})
            return self._compute(aten.view.default, (joined, tuple(tensor.shape)), {}), self._log.keys.of(parts[0]).key
        key, dtype = self._log.keys.of(tensor)
        return self.declare(role, key, Form.of(tensor)._replace(dtype=dtype)), key

    def incoming_gradient(self, result: Tensor) -> Traced:
        """The gradient that a call waits for."""
        form = Form.dense(tuple(result.shape), result.dtype)
        results = [result_of(form.sizes, form.dtype)]
        operation = RecordedOperation("computed", INCOMING_GRADIENT, [RecordedArgument("tensor")], results)
        return Traced.make(form, self, self._add(self._log.add(operation), [self.value_of(self.traced(result))])[0])

    def close(self) -> None:
        """Its tensors refer to it, and the collector would take long to find that cycle."""
        self._stored.clear()

    def value_of(self, tensor: Traced) -> int:
        """A view is made again if its memory has been written to since."""
        view = tensor.made_as
        if view is not None and tensor.writes_seen != tensor.memory.writes:
            again = self._compute(view.operator, (view.parent, *view.args), view.kwargs)
            tensor.value = _as_list(again)[view.position].value
            tensor.writes_seen = tensor.memory.writes
        return tensor.value

    def __torch_dispatch__(
        self, operator: Any, _: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self._log.modules.follow_backward()
        if operator is aten.lift_fresh.default:
            return self._literal(args[0])
        if operator is aten._local_scalar_dense.default and self._log.keys.is_fixed(args[0]):
            return args[0].item()
        if instructions.is_in_place(operator):
            self._write(operator, args, kwargs)
            return args[0]
        if instructions.is_view(operator):
            return self._view(operator, args, kwargs)
        return self._compute(operator, args, kwargs)

    def _literal(self, tensor: Tensor) -> Any:
        """A single number stays in the graph, where it may follow the batch's shape."""
        if tensor.numel() == 1:
            return self._compute(aten.full.default, (tensor.shape, tensor.item()), {"dtype": tensor.dtype})
        return self._compute(aten.clone.default, (tensor,), {})

    def _view(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Some only may return a view, as reshape does. Their parts say whether they do.
        if instructions.is_composite(operator):
            with self:
                return operator.decompose(*args, **kwargs)
        parent = self.traced(args[0])
        results = self._compute(operator, args, kwargs)
        for position, result in enumerate(_as_list(results)):
            result.made_as = View(parent, operator, args[1:], kwargs, position)
            result.memory = parent.memory
            result.writes_seen = parent.memory.writes
        return results

    def _write(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if operator is aten.detach_.default:
            return
        target = self.traced(args[0])
        # Gemma 3n clamps some weights in each training call. A graph clamps a copy, which gives those calls the same.
        is_repeatable = operator is aten.clamp_.default and target.memory.is_frozen
        if target.memory.name and not is_repeatable:
            raise UnrecordableError(f"changes {target.memory.name!r} in a call, and an export keeps no state")
        if operator is aten.copy_.default:
            new = self.traced(args[1])
        else:
            new = self._compute(instructions.functional_form(operator), args, kwargs)
        if new.form.dtype != target.form.dtype:
            new = self._compute(aten._to_copy.default, (new,), {"dtype": target.form.dtype})
        if new.form.sizes != target.form.sizes:
            new = self._compute(aten.expand.default, (new, target.form.sizes), {})
        self._assign(target, new)

    def _assign(self, target: Traced, new: Traced) -> None:
        value = self.value_of(new)
        if target.made_as is None:
            target.memory.writes += 1
        else:
            self._assign(
                target.made_as.parent, self._compute(*writes.inverse(target.made_as, new), target.made_as.kwargs)
            )
        target.value = value
        target.writes_seen = target.memory.writes

    def _compute(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The results are new tensors, whatever the operator."""
        values: list[int] = []
        key = (operator, self._outline(args, values), tuple(kwargs), self._outline(tuple(kwargs.values()), values))
        expansion = self._expansions.get(key)
        if expansion is None:
            expansion = Graph(self._log, self._expansions)._expand(operator, args, kwargs)
            self._expansions[key] = expansion
        for step in expansion.steps:
            values += self._add(step.operation, [values[each] for each in step.reads])
        return self._tensors_for(expansion.results, values)

    def _outline(self, argument: Any, values: list[int]) -> Hashable:
        """All of an argument that its expansion can depend on. The values of its tensors go to the list."""
        if isinstance(argument, Tensor):
            tensor = self.traced(argument)
            values.append(self.value_of(tensor))
            return tensor.form
        if isinstance(argument, tuple | list):
            return tuple([self._outline(each, values) for each in argument])
        # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        return repr(argument) if isinstance(argument, bool | float) else argument

    def _add(self, operation: int, reads: list[int]) -> range:
        self.steps.append(RecordedStep(operation, reads, self._log.modules.running[-1]))
        first = self._value_count
        self._value_count += len(self._log.operations[operation].results)
        return range(first, self._value_count)

    def _tensors_for(self, results: Any, values: list[int]) -> Any:
        if isinstance(results, _Result):
            return Traced.make(results.form, self, values[results.value])
        if isinstance(results, tuple | list):
            return tuple(self._tensors_for(each, values) for each in results)
        return results

    def _expand(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Expansion:
        """Makes this new graph of one call."""
        args, kwargs = _torch_private.tree_map_only(Tensor, self._stand_in, (args, kwargs))
        with self:
            results = primitives.decomposed(operator, args, kwargs)
        if results is NotImplemented:
            results = self._primitive(operator, args, kwargs)
        described = _torch_private.tree_map_only(Traced, lambda each: _Result(each.form, self.value_of(each)), results)
        return Expansion(self.steps, described)

    def _stand_in(self, tensor: Tensor) -> Traced:
        stand_in = Traced.make(Form.of(tensor), self, self._value_count)
        stand_in.memory.name = "an operator's argument"
        self._value_count += 1
        return stand_in

    def _primitive(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results = primitives.on_meta(operator, args, kwargs)
        listed = _as_list(results)
        if not any(isinstance(each, Tensor) for each in listed):
            return results
        if operator in primitives.IDENTITIES:
            values = [args[0].value]
        elif operator in primitives.UNINITIALIZED:
            values = [self._compute(aten.full.default, (results.shape, 0), {"dtype": results.dtype}).value]
        else:
            operation, reads = instructions.operation_of(operator, instructions.by_name(operator, args, kwargs), listed)
            values = list(self._add(self._log.add(operation), [each.value for each in reads]))
        made = [
            each if each is None else Traced.make(Form.of(each), self, v)
            for each, v in zip(listed, values, strict=True)
        ]
        return made[0] if isinstance(results, Tensor) else made


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]
