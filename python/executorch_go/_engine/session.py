"""A loaded program: its weights, its runners, and the lock that makes calls take turns."""

import copy
import functools
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from executorch_go import _fork
from executorch_go._engine import delegates, executorch_runtime, inputs, no_gradient, operators
from executorch_go._engine.observers import Recorder
from executorch_go._engine.runner import Runner, where_is
from executorch_go._engine.weights import State, Weights, require_fit
from executorch_go._errors import Code, Error
from executorch_go._files.program import Method, Program
from executorch_go._files.source import StrPath
from executorch_go._text import quoted


def require_kernels(program: Program, method: Method, device_type: str = "cpu") -> ModuleType | None:
    """Raises one error with all that a method lacks. Returns ExecuTorch's runtime if the method goes there."""
    runtime = executorch_runtime.find() if program.delegated else None
    if runtime:
        lacking, backends = delegates.lacks(runtime, method)
    else:
        lacking, backends = operators.missing(method.operators, device_type), method.backends
    problems = []
    if backends:
        remedy = (
            "which this build of ExecuTorch lacks"
            if runtime
            else f"which need ExecuTorch's runtime ({executorch_runtime.INSTALL_ADVICE})"
        )
        problems.append(f"it delegates to the backends {quoted(backends)}, {remedy}")
    if lacking:
        unregistered = f"are refused, or not registered with torch.library for device {device_type!r}"
        remedy = "ExecuTorch's runtime lacks" if runtime else unregistered
        problems.append(f"it needs {len(lacking)} operators that {remedy}: {quoted(lacking)}")
    if problems:
        code = Code.OPERATOR_MISSING if lacking else Code.NOT_FOUND
        raise Error(f"{where_is(program, method)} cannot run: {'; and '.join(problems)}", code)
    return runtime


class Session:
    def __init__(
        self,
        program: Program | Error,
        *,
        device: str | torch.device = "cpu",
        recorder: Recorder | None = None,
        by_method: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        """An error in place of the program is raised at first use, as ExecuTorch's modules do."""
        self._program, self.recorder, self._by_method, self._cuda_graphs = program, recorder, by_method, cuda_graphs
        self.weights = Weights(torch.device(device))
        self._lock = _fork.ProcessLock()
        # By method, and whether only the user outputs are wanted.
        self._runners: dict[tuple[str, bool], Runner | delegates.Delegated] = {}
        self._delegated: delegates.Delegated | None = None

    def __getstate__(self) -> dict[str, Any]:
        if self._delegated is not None and any(method.trains for method in self.program.methods.values()):
            raise Error("the weights that ExecuTorch's runtime is training cannot be pickled", Code.NOT_SUPPORTED)
        return self.__dict__ | {"_runners": {}, "_delegated": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        """The copy is bound already, so it can be made and called in a forked child."""
        twin = Session.__new__(Session)
        with self.lock:
            twin.__dict__ = copy.deepcopy(self.__getstate__(), memo)
            twin._runners = {key: runner.twin() for key, runner in self._runners.items() if isinstance(runner, Runner)}
        return twin

    @property
    def lock(self) -> "threading.RLock":
        return self._lock.get()

    @property
    def program(self) -> Program:
        if isinstance(program := self._program, Error):
            raise Error(str(program), program.code)
        return program

    def is_open(self) -> bool:
        return isinstance(self._program, Program)

    def close(self) -> None:
        """Waits for a running call. Files are released once no tensor views them."""
        with self.lock:
            if isinstance(self._program, Program):
                self._program = Error(f"the module of {self._program.name!r} is closed", Code.INVALID_STATE)
            self.weights.release()
            self._runners, self._delegated = {}, None

    def usable_program(self) -> Program:
        """The program, if its files are open and unchanged. Hold the lock while using it."""
        _fork.settle_threads()
        program = self.program
        program.sources.check_unchanged()
        return program

    def unbind(self, method_name: str | None = None) -> None:
        """Makes later calls bind anew, because a constant is about to change."""
        self._runners = {key: runner for key, runner in self._runners.items() if method_name not in (None, key[0])}

    def prepare(
        self, name: str, *, own_state: State | None = None, user_outputs_only: bool = False
    ) -> Runner | delegates.Delegated:
        """Binds a method, and makes its state. `own_state` keeps apart what methods do not share."""
        with self.lock:
            program = self.usable_program()
            method, key = program.method(name), (name, user_outputs_only)
            runner = self._runners.get(key) or self._bind(program, method, user_outputs_only)
            if isinstance(runner, Runner) and (key not in self._runners or own_state == {}):
                for variable in runner.variables:
                    require_fit(self.weights.current(variable, own_state), variable.layout, variable.name)
            self._runners[key] = runner
            return runner

    def _bind(self, program: Program, method: Method, user_outputs_only: bool) -> Runner | delegates.Delegated:
        runtime = require_kernels(program, method, self.weights.device.type)
        if runtime is None:
            # Tensors made in inference mode could not be used with autograd outside it.
            with torch._C._InferenceMode(False):
                return Runner(
                    program, method, self.weights, user_outputs_only=user_outputs_only, cuda_graphs=self._cuda_graphs
                )
        program.check_data([method])
        if self._delegated is None:
            self._delegated = delegates.Delegated(runtime, program, self._by_method)
        return self._delegated

    def check_inputs(self, name: str, given: Sequence[Any]) -> list[Any]:
        program = self.program
        return inputs.checked(program.method(name), given, where_is(program, program.method(name)))

    def run(
        self,
        name: str,
        given: Sequence[Any],
        *,
        live_from: int | None = None,
        own_state: State | None = None,
        user_outputs_only: bool = False,
    ) -> list[Any]:
        """Outputs that are state are copies, except from position `live_from` on."""
        with self.lock:
            runner = self.prepare(name, own_state=own_state, user_outputs_only=user_outputs_only)
            method = self.program.method(name)
            where = where_is(self.program, method)
            checked = inputs.checked(method, given, where)
            if isinstance(runner, Runner):
                variables = [self.weights.current(variable, own_state) for variable in runner.variables]
                buffers = [x for x, variable in zip(variables, runner.variables, strict=True) if variable.is_buffer]
                written = runner.written_inputs
                # A joint graph's own gradients treat its buffers as constants.
                changed = [
                    x for x, v in zip(variables, runner.variables, strict=True) if v.written and not method.trains
                ]
                call = functools.partial(runner.run, checked, variables, live_from, self.recorder)
            else:
                variables, buffers, changed, written = [], [], [], method.mutable_inputs
                call = functools.partial(runner.run, method, checked, live_from)

            tracked = no_gradient.requiring_gradients([*checked, *buffers])
            no_gradient.refuse_tangents([*checked, *variables], where)
            if tracked:
                no_gradient.refuse_transforms(where)
            for position in written:
                inputs.require_writable(given[position], f"{where}: input {position}")
            outputs = self.recorder.call(call) if self.recorder else call()
            for position in written:
                inputs.write_back(given[position], checked[position])
        if tracked:
            no_gradient.mark_written([*changed, *(given[position] for position in written)], tracked, where)
            users = method.user_outputs
            outputs[:users] = no_gradient.Refuse.apply(where, outputs[:users], *tracked)  # type: ignore[no-untyped-call]
        return outputs

    def attribute(self, name: str, key: str, own_state: State | None = None) -> Tensor:
        """Live state, or a private copy of a constant."""
        with self.lock:
            runner = self.prepare(name, own_state=own_state)
            program = self.program
            method = program.method(name)
            declared = method.named_tensors.get(key)
            if not isinstance(runner, Runner):
                return runner.attribute(method, key)
            for variable in runner.variables:
                if key and variable.name == key:
                    return self.weights.current(variable, own_state)
            if declared is None:
                raise Error(f"{where_is(program, method)} has no attribute {key!r}", Code.NOT_FOUND)
            entry = program.entry_of(declared)
            if entry is None:
                raise Error(f"attribute {key!r} of {where_is(program, method)} has no lasting value", Code.NOT_FOUND)
            return entry.tensor()

    def write_etdump(self, path: StrPath, debug_buffer_path: StrPath | None) -> None:
        if self.recorder is None:
            raise Error("there is no ETDump to write; load with enable_etdump=True", Code.INVALID_STATE)
        with self.lock:
            self.recorder.write(path, debug_buffer_path)
