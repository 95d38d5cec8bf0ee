"""Runs a plan on torch."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._engine.memory.budget import Schedule
from executorch_go._engine.plans.bound_plan import BoundPlan
from executorch_go._engine.plans.suspended import SuspendedCall
from executorch_go._engine.plans.weights import Variables, Weights
from executorch_go._engine.steps import loop, modes, observers
from executorch_go._engine.steps.modes import NoAutocast, NoAutograd
from executorch_go._engine.steps.runner import State
from executorch_go._errors import Error
from executorch_go._files import pages, tensors


class PlanRunner:
    """A plan with the tensors that it has at this moment. It is made anew for each call."""

    def __init__(self, plan: BoundPlan, weights: Weights, own: Variables | None) -> None:
        self._plan = plan
        self._device = weights.device
        self._ledger = weights.ledger
        self._pool = weights.pool
        self._table = weights.table(plan, own)
        self._variables = weights.variables(plan, own)

    @property
    def written_inputs(self) -> Sequence[int]:
        return self._plan.written_inputs

    @property
    def state(self) -> State:
        pairs = list(zip(self._plan.variables, self._variables, strict=True))
        return State(
            all=self._variables,
            buffers=[tensor for variable, tensor in pairs if variable.role == "buffer"],
            written=[tensor for variable, tensor in pairs if variable.written],
        )

    @property
    def may_have_buffers(self) -> bool:
        return bool(self.state.buffers)

    def suits(self, inputs: Sequence[Any]) -> bool:
        return self._plan.suits(inputs)

    def attribute(self, name: str) -> Tensor | None:
        pairs = zip(self._plan.variables, self._variables, strict=True)
        return next((tensor for variable, tensor in pairs if name and variable.name == name), None)

    def parameters(self) -> dict[str, Tensor]:
        pairs = zip(self._plan.variables, self._variables, strict=True)
        by_name = {variable.name: tensor for variable, tensor in pairs if variable.role == "parameter"}
        return {name: by_name[name] for name in self._plan.method.parameters}

    def unwritten(self) -> dict[str, Tensor]:
        pairs = zip(self._plan.variables, self._variables, strict=True)
        return {v.name: _with_shape(tensor, v.layout.sizes) for v, tensor in pairs if v.name and not v.written}

    def run(self, inputs: Sequence[Any], uncopied_from: int | None, recorder: observers.Recorder | None) -> list[Any]:
        schedule = self._schedule(inputs)
        targets = _Targets()
        with NoAutocast(), NoAutograd():
            inputs = self._ready_inputs(inputs, targets)
            variables = self._ready_variables(targets)
            if recorder or observers.profiling() or observers.seeking_nan():
                outputs = self._run_watched(inputs, variables, schedule, recorder)
            elif self._table.replayer:
                outputs = self._replay(inputs, variables, schedule)
            else:
                outputs = self._execute(inputs, variables, schedule)
            targets.write_back()
            for position in self._plan.state_outputs:
                if uncopied_from is None or position < uncopied_from:
                    outputs[position] = outputs[position].clone()
        return outputs

    def suspended(self, inputs: Sequence[Any]) -> SuspendedCall:
        """For a method that waits for a gradient, and writes to nothing."""
        schedule = self._schedule(inputs)
        slots = self._filled(inputs, self._variables, schedule)
        return SuspendedCall(self._plan, schedule, slots, self._pool.lend(schedule.pooled), self._ledger)

    def _schedule(self, inputs: Sequence[Any]) -> Schedule:
        ledger = self._ledger
        schedule = self._plan.budget.schedule(inputs, ledger.limit, ledger.reserved, is_frugal=ledger.is_frugal)
        ledger.make_room(schedule.peak)
        ledger.has_released = self._plan.budget.should_release(schedule, is_asked=ledger.asks_to_release())
        return schedule.releasing if ledger.has_released else schedule

    def _ready_inputs(self, inputs: Sequence[Any], targets: "_Targets") -> list[Any]:
        ready = [x.to(self._device) if isinstance(x, Tensor) else x for x in inputs]
        for position in self._plan.written_inputs:
            given = inputs[position]
            if given.device != self._device:
                raise Error(f"{self._plan.where} writes to input {position}, so it must be on {self._device}")
            layout = self._plan.method.inputs[position].layout
            assert layout is not None
            ready[position] = targets.stage(given, given.shape, layout.dim_order)
        return ready

    def _ready_variables(self, targets: "_Targets") -> list[Tensor]:
        ready = []
        for variable, tensor in zip(self._plan.variables, self._variables, strict=True):
            layout = variable.layout
            if variable.written:
                ready.append(targets.stage(tensor, layout.sizes, layout.dim_order))
            else:
                ready.append(_with_shape(tensor, layout.sizes))
        return ready

    def _execute(self, inputs: Sequence[Any], variables: Sequence[Tensor], schedule: Schedule) -> list[Any]:
        loan = self._pool.lend(schedule.pooled if modes.tensors_show_memory() else 0)
        outputs = loan.run(functools.partial(self._run_steps, inputs, variables, schedule))
        loan.end()
        return outputs

    def _filled(self, inputs: Sequence[Any], variables: Sequence[Tensor], schedule: Schedule) -> list[Any]:
        slots = self._table.slots.copy()
        for variable, tensor in zip(self._plan.variables, variables, strict=True):
            is_released = schedule.releases_weights and variable.role == "stand_in"
            slots[variable.slot] = pages.releasable(tensor) if is_released else tensor
        for given in self._plan.inputs:
            slots[given.slot] = inputs[given.position]
        return slots

    def _run_steps(self, inputs: Sequence[Any], variables: Sequence[Tensor], schedule: Schedule) -> list[Any]:
        plan, slots = self._plan, self._filled(inputs, variables, schedule)
        schedule.run(schedule.blocks, slots, plan.where)
        outputs = [slots[output.slot] for output in plan.outputs]
        # A list is a literal of the plan's, which the caller must not be able to change.
        return [list(output) if type(output) is list else output for output in outputs]

    def _replay(self, inputs: Sequence[Any], variables: Sequence[Tensor], schedule: Schedule) -> list[Any]:
        assert self._table.replayer is not None
        execute = functools.partial(self._execute, variables=variables, schedule=schedule)
        outputs, are_in_graph = self._table.replayer(execute, inputs, variables)
        return [
            output.clone() if are_in_graph and isinstance(output, Tensor) and not declared.is_state else output
            for declared, output in zip(self._plan.outputs, outputs, strict=True)
        ]

    def _run_watched(
        self,
        inputs: Sequence[Any],
        variables: Sequence[Tensor],
        schedule: Schedule,
        recorder: observers.Recorder | None,
    ) -> list[Any]:
        plan = self._plan
        setup_recorder = recorder if recorder and recorder.watches_setup else None
        if setup_recorder or observers.seeking_nan():
            setup = observers.watched(plan.setup, plan.weight_names, setup_recorder)
            loop.run(setup, self._table.slots.copy(), plan.where)
        blocks = observers.watched(schedule.blocks, plan.weight_names, recorder)
        with torch.profiler.record_function(f"executorch_go: {plan.where}"):
            return self._execute(inputs, variables, dataclasses.replace(schedule, blocks=blocks))


def _with_shape(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    return tensor if tensor.shape == sizes else tensor.reshape(sizes)


class _Targets:
    """The tensors that one call writes to. A plan needs them dense, so others are written through a copy."""

    def __init__(self) -> None:
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []

    def stage(self, tensor: Tensor, sizes: Sequence[int], dim_order: Sequence[int]) -> Tensor:
        # Autograd learns of the write first, since a call that fails may have made part of it.
        torch.autograd.graph.increment_version(tensor)
        staged = tensors.dense(_with_shape(tensor, sizes), dim_order)
        if staged is not tensor and not tensors.may_share_memory(staged, tensor):
            self._originals.append(tensor)
            self._copies.append(staged)
        return staged

    def write_back(self) -> None:
        if self._originals:
            copies = [staged.reshape(x.shape) for staged, x in zip(self._copies, self._originals, strict=True)]
            _torch_private.copy_each(self._originals, copies)
