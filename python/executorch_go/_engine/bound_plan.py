"""Plans with their steps bound to torch. They hold no weights, so all copies of a model share them."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from executorch_go import _planning
from executorch_go._engine.binding import Binder
from executorch_go._engine.support import require_kernels
from executorch_go._errors import Error
from executorch_go._files.program import Program
from executorch_go._native import go, messages


class BoundPlan:
    def __init__(self, program: Program, plan: messages.Plan, device: torch.device) -> None:
        self.method = program.methods[plan.method]
        self.where = program.where(self.method)
        self.sources = program.sources
        self.constants = plan.constants
        self.variables = plan.variables
        self.weight_names = plan.weight_names
        self.inputs = plan.inputs
        self.outputs = plan.outputs
        self.written_inputs = [given.position for given in plan.inputs if given.written]
        self.state_outputs = [position for position, output in enumerate(plan.outputs) if output.is_state]
        self.is_replayable = plan.static and bool(plan.steps) and not self.written_inputs

        binder = Binder(plan, device)
        try:
            self.setup = binder.blocks(plan.setup)
            self.blocks = binder.blocks(plan.steps)
        except Error as failure:
            raise Error(f"{self.where} cannot run: {failure}", failure.code) from None
        # A slot table that holds only the literals.
        self.literals: Sequence[Any] = binder.table


class Plans:
    """Makes each plan of a program once."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._model: messages.Model | None = None
        self._bound: dict[tuple[str, messages.Variant, torch.device], BoundPlan] = {}

    def __deepcopy__(self, memo: object) -> "Plans":
        return self

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Plans, (self._program,)

    def as_model(self, device: torch.device) -> messages.Model:
        """Plans all methods as those of one model, which share their weights. It must come before any `get`."""
        if self._model is None:
            program = self._program
            problems = program.problems(functools.partial(require_kernels, program, device_type=device.type))
            if problems:
                raise Error("\n".join(map(str, problems)), problems[0].code)
            options = _planning.options_for(program.user_methods(), device.type)
            model = go.load_model(program.handle, program.data_map(), options)
            for plan in model.plans:
                self._bind(plan, device)
            self._model = msgspec.structs.replace(model, plans=())
        return self._model

    def _bind(self, plan: messages.Plan, device: torch.device) -> None:
        variant = messages.Variant(plan.user_outputs_only, plan.without_dropout)
        self._bound[plan.method, variant, device] = BoundPlan(self._program, plan, device)

    def get(self, method: messages.Method, variant: messages.Variant, device: torch.device) -> BoundPlan:
        key = (method.name, variant, device)
        if key not in self._bound:
            require_kernels(self._program, method, device.type)
            options = _planning.options_for([method], device.type)
            varying = self._model.varying if self._model else ()
            plan = self._program.plan(method, options, variant=variant, varying=varying)
            self._bind(plan, device)
        return self._bound[key]
