"""One method, lowered and bound. It is given its parameters and buffers on each call."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go._engine import binding, loop, observers, operators
from executorch_go._engine.cuda_graph import Replayer
from executorch_go._engine.weights import Weights, variable_of
from executorch_go._errors import Error
from executorch_go._files import tensors
from executorch_go._files.program import Method, Program

# Steps run below autograd, with no view tracking and no autocast. Unlike inference mode, this leaves results ordinary
# tensors. Unlike torch.no_grad, these guards are entered and left in C, so Ctrl-C cannot leave one in force.
_NoAutocast = torch._C._DisableAutocast
_NoAutograd = torch._C._AutoDispatchBelowADInplaceOrView


def where_is(program: Program, method: Method) -> str:
    return f"method {method.name!r} of {program.name!r}"


class Runner:
    def __init__(
        self, program: Program, method: Method, weights: Weights, *, user_outputs_only: bool, cuda_graphs: bool
    ) -> None:
        self._where, self._device, self._method = where_is(program, method), weights.device, method
        kernels = {name: kernel for name in method.operators if (kernel := operators.find(name, self._device.type))}
        plan = program.lower(
            method,
            user_outputs_only=user_outputs_only,
            writes={name: kernel.writes for name, kernel in kernels.items()},
            with_layouts={name: True for name, kernel in kernels.items() if kernel.outs},
            live=dict.fromkeys(weights.live, True),
        )
        slots = plan["slots"]
        self.variables = [
            variable_of(program, method.name, number, slot) for number, slot in enumerate(slots) if weights.varies(slot)
        ]
        self._table: list[Any] = [
            weights.fill(program, slot) if "kind" in slot and not weights.varies(slot) else None for slot in slots
        ]
        self._names = [slot.get("name", "") for slot in slots]
        self._inputs = [(p, item["slot"]) for p, item in enumerate(plan["inputs"]) if item["slot"] >= 0]
        self.written_inputs = [position for position, item in enumerate(plan["inputs"]) if item.get("written")]
        self._outputs = [item["slot"] for item in plan["outputs"]]
        self._live = [position for position, item in enumerate(plan["outputs"]) if item.get("live")]

        literals = {number for number, slot in enumerate(slots) if slot.get("kind") == "literal"}
        literals -= {
            slot for step in plan["steps"] if step["kind"] in ("scalar", "move") for slot in step.get("results", ())
        }
        binder = binding.Binder(self._table, literals, kernels, self._device)
        try:
            self._setup, self._blocks = binder.blocks(plan["setup"]), binder.blocks(plan["steps"])
        except Error as failure:
            raise Error(f"{self._where} cannot run: {failure}", failure.code) from None
        with _NoAutocast(), _NoAutograd():
            loop.run(self._setup, self._table, self._where)

        replayable = self._device.type == "cuda" and plan["static"] and plan["steps"] and not self.written_inputs
        self._replayer = Replayer(self._device, self._where) if cuda_graphs and replayable else None

    def twin(self) -> "Runner":
        """A runner for a copy of the model. The two share all that calls leave unchanged."""
        twin = copy.copy(self)
        if self._replayer:
            twin._replayer = Replayer(self._device, self._where)
        return twin

    def run(
        self,
        inputs: Sequence[Any],
        variables: Sequence[Tensor],
        live_from: int | None,
        recorder: observers.Recorder | None,
    ) -> list[Any]:
        """Takes checked inputs. Outputs that are state are copies, except from position `live_from` on."""
        borrowed = False
        targets = _Targets()
        with _NoAutocast(), _NoAutograd():
            inputs, variables = self._ready_inputs(inputs, targets), self._ready_variables(variables, targets)
            if recorder or observers.profiling() or observers.seeking_nan():
                outputs = self._run_watched(inputs, variables, recorder)
            elif self._replayer:
                execute = functools.partial(self._execute, variables=variables, blocks=self._blocks)
                outputs, borrowed = self._replayer(execute, inputs, variables)
            else:
                outputs = self._execute(inputs, variables, self._blocks)
            targets.write_back()
            if borrowed:
                live = set(self._live)
                outputs = [x.clone() if isinstance(x, Tensor) and p not in live else x for p, x in enumerate(outputs)]
            for position in self._live:
                if live_from is None or position < live_from:
                    outputs[position] = outputs[position].clone()
        return outputs

    def _ready_inputs(self, inputs: Sequence[Any], targets: "_Targets") -> list[Any]:
        ready = [x.to(self._device) if isinstance(x, Tensor) else x for x in inputs]
        for position in self.written_inputs:
            if inputs[position].device != self._device:
                raise Error(f"{self._where} writes to input {position}, so it must be on {self._device}")
            layout = self._method.inputs[position].layout
            assert layout is not None
            ready[position] = targets.stage(inputs[position], inputs[position].shape, layout.dim_order)
        return ready

    def _ready_variables(self, given: Sequence[Tensor], targets: "_Targets") -> list[Tensor]:
        ready = []
        for variable, tensor in zip(self.variables, given, strict=True):
            layout = variable.layout
            if variable.written:
                ready.append(targets.stage(tensor, layout.sizes, layout.dim_order))
            else:
                ready.append(tensor if tensor.shape == layout.sizes else tensor.reshape(layout.sizes))
        return ready

    def _execute(self, inputs: Sequence[Any], variables: Sequence[Tensor], blocks: list[binding.Block]) -> list[Any]:
        slots = self._table.copy()
        for variable, tensor in zip(self.variables, variables, strict=True):
            slots[variable.slot] = tensor
        for position, slot in self._inputs:
            slots[slot] = inputs[position]
        loop.run(blocks, slots, self._where)
        return [list(slots[slot]) if type(slots[slot]) is list else slots[slot] for slot in self._outputs]

    def _run_watched(
        self, inputs: Sequence[Any], variables: Sequence[Tensor], recorder: observers.Recorder | None
    ) -> list[Any]:
        if observers.seeking_nan():
            loop.run(observers.watched(self._setup, self._names, None), self._table.copy(), self._where)
        blocks = observers.watched(self._blocks, self._names, recorder)
        with torch.profiler.record_function(f"executorch_go: {self._where}"):
            return self._execute(inputs, variables, blocks)


class _Targets:
    """The tensors that one call writes to. A plan needs them dense, so others are written through a copy."""

    def __init__(self) -> None:
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []

    def stage(self, tensor: Tensor, sizes: Sequence[int], dim_order: Sequence[int]) -> Tensor:
        # Autograd learns of the write first, since a call that fails may have made part of it.
        torch.autograd.graph.increment_version(tensor)
        staged = tensors.dense(tensor if tensor.shape == sizes else tensor.reshape(sizes), dim_order)
        if staged is not tensor and not tensors.may_share_memory(staged, tensor):
            self._originals.append(tensor)
            self._copies.append(staged)
        return staged

    def write_back(self) -> None:
        if self._originals:
            copies = [staged.reshape(x.shape) for staged, x in zip(self._copies, self._originals, strict=True)]
            torch._foreach_copy_(self._originals, copies)
