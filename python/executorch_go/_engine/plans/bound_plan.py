"""Plans with their steps bound to torch. They hold no weights, so all copies of a model share them."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from executorch_go import _planning
from executorch_go._engine.kernels.registry import Kernels
from executorch_go._engine.memory.budget import Budget
from executorch_go._engine.plans.support import require_kernels
from executorch_go._engine.steps import fallbacks
from executorch_go._errors import Error
from executorch_go._files.program import Program
from executorch_go._native import go, messages
from executorch_go._native.runtime import Handle


class BoundPlan:
    def __init__(self, program: Program, plan: messages.Plan, device: torch.device, planners: Handle) -> None:
        self.method = program.methods[plan.method]
        self.where = program.where(self.method)
        self.sources = program.sources
        self.constants = plan.constants
        self.variables = plan.variables
        self.weight_names = plan.weight_names
        self.inputs = plan.inputs
        self.outputs = plan.outputs
        self.presumed = plan.presumed
        self.written_inputs = [given.position for given in plan.inputs if given.written]
        self.state_outputs = [position for position, output in enumerate(plan.outputs) if output.is_state]
        self.is_replayable = plan.static and bool(plan.steps) and not self.written_inputs

        binder = Kernels(device).binder(plan)
        try:
            self.setup = binder.blocks(plan.setup)
            self.blocks = binder.blocks(plan.steps)
        except Error as failure:
            raise Error(f"{self.where} cannot run: {failure}", failure.code) from None
        # A slot table that holds only the literals.
        self.literals: Sequence[Any] = binder.table
        assert plan.memory is not None
        self.budget = Budget(plan.memory, planners, self.blocks, self.where, device)

    def suits(self, inputs: Sequence[Any]) -> bool:
        """Whether checked inputs are as the plan presumes. A negative size stands for one length that is not 0."""
        lengths: dict[int, int] = {}
        for presumed in self.presumed:
            for size, wanted in zip(inputs[presumed.position].shape, presumed.sizes, strict=True):
                if size != (wanted if wanted >= 0 else lengths.setdefault(wanted, size or -1)):
                    fallbacks.count("presumed_shapes")
                    return False
        return True


class Plans:
    """Makes each plan of a program once."""

    def __init__(self, program: Program, unfused: bool, lent: tuple[str, ...] | None, int8: bool = False) -> None:
        self._program = program
        self._unfused = unfused
        self._lent = lent
        self._int8 = int8
        self._planners: Handle | None = None
        self._model: messages.Model | None = None
        self._bound: dict[tuple[str, messages.Variant, torch.device], BoundPlan] = {}

    def __deepcopy__(self, memo: object) -> "Plans":
        return self

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Plans, (self._program, self._unfused, self._lent, self._int8)

    def _options(self, methods: Sequence[messages.Method], device: torch.device) -> messages.RunnerOptions:
        if self._planners is None:
            planners = Handle()
            go.new_planner_list(planners)
            self._planners = planners
        options = _planning.options_for(methods, device.type)
        return msgspec.structs.replace(options, unfused=self._unfused, int8=self._int8, planners=self._planners.number)

    def as_model(self, device: torch.device) -> messages.Model:
        """Plans all methods as those of one model, which share their weights. It must come before any `get`."""
        if self._model is None:
            program = self._program
            problems = program.problems(functools.partial(require_kernels, program, device_type=device.type))
            if problems:
                raise Error("\n".join(map(str, problems)), problems[0].code)
            options = self._options(program.user_methods(), device)
            model = go.load_model(program.handle, program.data_map(), options)
            for plan in model.plans:
                self._bind(plan, device)
            self._model = msgspec.structs.replace(model, plans=())
        return self._model

    def _bind(self, plan: messages.Plan, device: torch.device) -> None:
        assert self._planners is not None
        self._bound[plan.method, plan.variant, device] = BoundPlan(self._program, plan, device, self._planners)

    def get(self, method: messages.Method, variant: messages.Variant, device: torch.device) -> BoundPlan:
        key = (method.name, variant, device)
        if key not in self._bound:
            require_kernels(self._program, method, device.type)
            options = self._options([method], device)
            varying = self._lent or (self._model.varying if self._model else ())
            plan = self._program.plan(method, options, variant=variant, varying=varying, is_lent=self._lent is not None)
            self._bind(plan, device)
        return self._bound[key]
