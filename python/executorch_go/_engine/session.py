"""A loaded program: its plans, its weights, and the lock that makes calls take turns."""

import copy
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from executorch_go import _fork
from executorch_go._engine import no_gradient
from executorch_go._engine.delegates import executorch_runtime
from executorch_go._engine.delegates.delegated_runner import (
    NO_OPTIONS,
    BackendOptions,
    DelegatedProgram,
    DelegatedRunner,
)
from executorch_go._engine.inputs import checks, llm_inputs
from executorch_go._engine.plans.bound_plan import Plans
from executorch_go._engine.plans.plan_runner import PlanRunner
from executorch_go._engine.plans.support import require_kernels
from executorch_go._engine.plans.suspended import SuspendedCall
from executorch_go._engine.plans.weights import Variables, Weights
from executorch_go._engine.steps.modes import uncompiled
from executorch_go._engine.steps.observers import Recorder
from executorch_go._engine.steps.runner import Runner
from executorch_go._errors import Code, Error
from executorch_go._files.program import Program, attribute_named
from executorch_go._files.source import StrPath
from executorch_go._native.messages import Method, Model, Variant


class Session:
    def __init__(
        self,
        program: Program | Error,
        *,
        weights: Weights | None = None,
        recorder: Recorder | None = None,
        by_method: bool = False,
        checks_shapes: bool = False,
        backend_options: BackendOptions = NO_OPTIONS,
        lent: tuple[str, ...] | None = None,
    ) -> None:
        """An error in place of the program is raised at first use, as ExecuTorch's modules do.

        `checks_shapes` means that the caller gives only inputs that suit the usual plans. With `lent`, it has the
        parameters and the constants of those names, which are in no file, and lends them to the weights by name.
        """
        self._program = program
        self._plans: Plans | None = None
        self._weights = weights or Weights(torch.device("cpu"))
        self._recorder = recorder
        self._by_method = by_method
        self._checks_shapes = checks_shapes
        self._backend_options = backend_options
        self._lent = lent
        self._lock = _fork.ProcessLock()
        self._delegated: DelegatedProgram | None = None
        self._delegated_runners: dict[str, DelegatedRunner] = {}

    def __getstate__(self) -> dict[str, Any]:
        if self._delegated is not None and self._delegated.has_state:
            raise Error(
                f"ExecuTorch's runtime holds the state of {self.program.name!r}, such as a cache or trained weights, "
                "and that cannot be copied or pickled. Do so before the first call, or after reset_state()",
                Code.NOT_SUPPORTED,
            )
        return self.__dict__ | {"_delegated": None, "_delegated_runners": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        twin = Session.__new__(Session)
        with self.lock:
            twin.__dict__ = copy.deepcopy(self.__getstate__(), memo)
        return twin

    @property
    def lock(self) -> "threading.RLock":
        return self._lock.get()

    @property
    def weights(self) -> Weights:
        return self._weights

    @property
    def records(self) -> bool:
        return self._recorder is not None

    @property
    def program(self) -> Program:
        if isinstance(self._program, Error):
            raise Error(str(self._program), self._program.code)
        return self._program

    def usable_program(self) -> Program:
        """The program, if its files are open and unchanged. Hold the lock while using it."""
        _fork.use_one_thread_after_fork()
        program = self.program
        program.sources.check_unchanged()
        return program

    def is_open(self) -> bool:
        return isinstance(self._program, Program)

    def close(self) -> None:
        """Waits for a running call. Files are released once no tensor views them."""
        with self.lock:
            if isinstance(self._program, Program):
                self._program = Error(f"the module of {self._program.name!r} is closed", Code.INVALID_STATE)
            self._weights.release()
            self._plans = None
            self._drop_delegated()

    def reset_delegated(self) -> None:
        """The runtime cannot reset a module, so its next use loads another. Hold the lock."""
        if self._delegated is not None and self._delegated.has_state:
            self._drop_delegated()

    def _drop_delegated(self) -> None:
        self._delegated = None
        self._delegated_runners = {}

    def runner(self, name: str, *, own: Variables | None = None, variant: Variant = Variant()) -> Runner:
        """Plans and binds a method at its first use. `own` holds the variables that methods do not share."""
        with self.lock:
            program = self.usable_program()
            method = program.method(name)
            runtime = executorch_runtime.find() if program.delegated else None
            if runtime:
                return self._delegated_runner(runtime, program, method)
            plan = self._program_plans().get(method, variant, self._weights.device)
            if plan.presumed and not self._checks_shapes:
                # A forked child could not make it when it is needed.
                general = self._program_plans().get(method, replace(variant, general=True), self._weights.device)
                self._weights.table(general, own)
            return PlanRunner(plan, self._weights, own)

    def as_model(self) -> Model:
        """Plans all methods to share their weights, and describes those. Hold the lock."""
        return self._program_plans().as_model(self._weights.device)

    def _program_plans(self) -> Plans:
        if self._plans is None:
            self._plans = Plans(self.program, unfused=self.records, lent=self._lent, int8=self._weights.int8)
        return self._plans

    def _delegated_runner(self, runtime: ModuleType, program: Program, method: Method) -> DelegatedRunner:
        adapter = self._weights.adapter
        if self._delegated is not None and not self._delegated.computes_with(adapter):
            self._drop_delegated()
        if method.name not in self._delegated_runners:
            require_kernels(program, method)
            program.check_data([method])
            if self._delegated is None:
                self._delegated = DelegatedProgram(
                    runtime, program, adapter, by_method=self._by_method, options=self._backend_options
                )
            self._delegated_runners[method.name] = DelegatedRunner(self._delegated, method)
        return self._delegated_runners[method.name]

    def listed_inputs(self, name: str, given: Any) -> list[Any]:
        return checks.listed(given, self.program.where(self.program.method(name)))

    def check_inputs(self, name: str, given: list[Any]) -> list[Any]:
        method = self.program.method(name)
        return checks.checked(method, self.listed_inputs(name, given), self.program.where(method))

    @uncompiled
    def run(
        self,
        name: str,
        given: Sequence[Any],
        *,
        uncopied_from: int | None = None,
        own: Variables | None = None,
        variant: Variant = Variant(),
        wide_gradients: bool = False,
    ) -> list[Any]:
        """An output that is a parameter or a buffer is a copy, except from position `uncopied_from` on.

        With `wide_gradients`, for a caller that has yet to scale them, those of float16 parameters may be float32.
        """
        with self.lock:
            runner = self.runner(name, own=own, variant=variant)
            method = self.program.methods[name]
            where = self.program.where(method)
            given = checks.listed(given, where)
            checked = checks.checked(method, given, where)
            if not runner.suits(checked):
                runner = self.runner(name, own=own, variant=replace(variant, general=True))
            state = runner.state
            tracked = no_gradient.requiring_gradients([*checked, *state.buffers])
            no_gradient.refuse_tangents([*checked, *state.all], where)
            if tracked:
                no_gradient.refuse_transforms(where)
            for position in runner.written_inputs:
                checks.require_writable(given[position], f"{where}: input {position}")

            llm_inputs.require_room(method, checked, where)
            try:
                outputs = self._call(runner, checked, uncopied_from)
            except Error as failure:
                better = llm_inputs.explained(failure, method, checked)
                if better:
                    raise better from failure.__cause__
                raise
            # A write during the call would have mixed old weights with new ones.
            self.program.sources.check_unchanged()

            if method.trains and not wide_gradients and not variant.user_outputs_only:
                _narrow_gradients(method, outputs)
            for position in runner.written_inputs:
                checks.write_back(given[position], checked[position])
            if tracked:
                written = [given[position] for position in runner.written_inputs]
                # A joint graph's own gradients treat its buffers as constants.
                no_gradient.mark_written(written if method.trains else [*written, *state.written], tracked, where)
                outputs[: method.user_outputs] = no_gradient.joined(outputs[: method.user_outputs], tracked, where)
            return outputs

    def suspended(self, name: str, given: Sequence[Any]) -> SuspendedCall:
        """A call that has yet to run, of a method that waits for a gradient."""
        with self.lock:
            runner = self.runner(name)
            assert isinstance(runner, PlanRunner)
            return runner.suspended(self.check_inputs(name, list(given)))

    def _call(self, runner: Runner, checked: list[Any], uncopied_from: int | None) -> list[Any]:
        if self._recorder:
            return self._recorder.call(lambda: runner.run(checked, uncopied_from, self._recorder))
        return runner.run(checked, uncopied_from, None)

    def attribute(self, method_name: str, name: str, own: Variables | None = None) -> Tensor:
        """A parameter or a buffer itself, or a private copy of a constant."""
        with self.lock:
            variable = self.runner(method_name, own=own).attribute(name)
            if variable is not None:
                return variable
            program = self.program
            method = program.method(method_name)
            declared = attribute_named(method, name)
            if declared is None:
                raise Error(f"{program.where(method)} has no attribute {name!r}", Code.NOT_FOUND)
            entry = program.entry_of(declared)
            if entry is None:
                raise Error(f"attribute {name!r} of {program.where(method)} has no lasting value", Code.NOT_FOUND)
            return entry.tensor()

    def live_weights(self, method_name: str) -> dict[str, Tensor]:
        """The named tensors that a call reads in place of the files' own, and does not write."""
        with self.lock:
            runner = self.runner(method_name) if self._plans else None
            return {**self._weights.adapter, **(runner.unwritten() if isinstance(runner, PlanRunner) else {})}

    def write_etdump(self, path: StrPath, debug_buffer_path: StrPath | None) -> None:
        if self._recorder is None:
            raise Error("there is no ETDump to write; load with enable_etdump=True", Code.INVALID_STATE)
        with self.lock:
            self._recorder.write(path, debug_buffer_path)


def _narrow_gradients(method: Method, outputs: list[Any]) -> None:
    """Plans compute in float32 the gradients that the file declares in float16."""
    for position in range(method.user_outputs, method.first_parameter):
        layout = method.outputs[position].layout
        if layout and layout.dtype == "float16":
            outputs[position] = outputs[position].half()
