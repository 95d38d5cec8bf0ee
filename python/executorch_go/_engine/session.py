"""A loaded program: its weights, its runners, and the lock that makes calls take turns."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from executorch_go import _fork
from executorch_go._engine import delegates, executorch_runtime, inputs, operators
from executorch_go._engine.observers import Recorder
from executorch_go._engine.runner import Runner, where_is
from executorch_go._engine.weights import Weights
from executorch_go._errors import Code, Error
from executorch_go._files.program import Method, Program
from executorch_go._files.source import StrPath
from executorch_go._text import quoted


def require_kernels(program: Program, method: Method) -> ModuleType | None:
    """Raises one error with all that a method lacks. Returns ExecuTorch's runtime if the method goes there."""
    runtime = executorch_runtime.find() if program.delegated else None
    lacking, backends = (
        delegates.lacks(runtime, method) if runtime else (operators.missing(method.operators), method.backends)
    )
    problems = []
    if backends:
        remedy = (
            "which this build of ExecuTorch lacks"
            if runtime
            else f"which need ExecuTorch's runtime ({executorch_runtime.INSTALL_ADVICE})"
        )
        problems.append(f"it delegates to the backends {quoted(backends)}, {remedy}")
    if lacking:
        remedy = "ExecuTorch's runtime lacks" if runtime else "are refused, or not registered with torch.library"
        problems.append(f"it needs {len(lacking)} operators that {remedy}: {quoted(lacking)}")
    if problems:
        code = Code.OPERATOR_MISSING if lacking else Code.NOT_FOUND
        raise Error(f"{where_is(program, method)} cannot run: {'; and '.join(problems)}", code)
    return runtime


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Binding makes many small objects and no garbage. The collections that they set off would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Session:
    def __init__(
        self,
        program: Program | Error,
        *,
        device: str | torch.device = "cpu",
        recorder: Recorder | None = None,
        by_method: bool = False,
    ) -> None:
        """An error in place of the program is raised at first use, as ExecuTorch's modules do."""
        self._program, self.recorder, self._by_method = program, recorder, by_method
        self.weights = Weights(torch.device(device))
        self._start()

    def _start(self) -> None:
        self.lock = _fork.new_lock()
        self._runners: dict[tuple[str, int, bool], Runner | delegates.Delegated] = {}
        self._delegated: delegates.Delegated | None = None

    def __getstate__(self) -> dict[str, Any]:
        if self._delegated is not None and any(method.trains for method in self.program.methods.values()):
            raise Error("the weights that ExecuTorch's runtime is training cannot be pickled", Code.NOT_SUPPORTED)
        return {key: value for key, value in self.__dict__.items() if key not in ("lock", "_runners", "_delegated")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()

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

    @contextlib.contextmanager
    def using(self) -> Iterator[Program]:
        """Holds the lock, with the files open and unchanged."""
        _fork.settle_threads()
        with self.lock:
            self.program.sources.check_unchanged()
            yield self.program

    def unbind(self) -> None:
        """Makes later calls bind anew, after a change to `weights`."""
        self._runners = {}

    def forget(self, name: str, instance: int) -> None:
        """Drops the runner and the state of an instance that is no longer in use. A finalizer may call this."""
        self._runners.pop((name, instance, False), None)
        for key in list(self.weights.state):
            if key[0] == (name, instance):
                del self.weights.state[key]

    def prepare(self, name: str, *, instance: int = 0, user_outputs_only: bool = False) -> Runner | delegates.Delegated:
        key = (name, instance, user_outputs_only)
        with self.using() as program:
            method = program.method(name)
            if key in self._runners:
                return self._runners[key]
            if runtime := require_kernels(program, method):
                program.check_data([method])
                if self._delegated is None:
                    self._delegated = delegates.Delegated(runtime, program, self._by_method)
                self._runners[key] = self._delegated
            else:
                # Tensors made in inference mode could not be updated outside it.
                with torch.inference_mode(False), _collector_paused():
                    self._runners[key] = Runner(
                        program, method, self.weights, instance=instance, user_outputs_only=user_outputs_only
                    )
            return self._runners[key]

    def check_inputs(self, name: str, given: Sequence[Any]) -> list[Any]:
        program = self.program
        return inputs.checked(program.method(name), given, where_is(program, program.method(name)))

    def run(
        self,
        name: str,
        given: Sequence[Any],
        *,
        live_from: int | None = None,
        instance: int = 0,
        user_outputs_only: bool = False,
    ) -> list[Any]:
        """Outputs that are state are copies, except from position `live_from` on."""
        with self.lock:
            runner = self.prepare(name, instance=instance, user_outputs_only=user_outputs_only)
            checked = self.check_inputs(name, given)
            with self.recorder.call() if self.recorder else contextlib.nullcontext():
                if isinstance(runner, Runner):
                    outputs = runner.run(checked, live_from, self.recorder)
                else:
                    outputs = runner.run(self.program.method(name), checked, live_from)
            if self.recorder:
                self.recorder.results(outputs)
            return outputs

    def attribute(self, name: str, key: str, instance: int = 0) -> Tensor:
        """Live state, or a private copy of a constant."""
        with self.using() as program:
            method, runner = program.method(name), self.prepare(name, instance=instance)
            declared = method.named_tensors.get(key)
            if not isinstance(runner, Runner):
                return runner.attribute(method, key)
            for slot, tensor in runner.state:
                if key and slot.get("name") == key:
                    return tensor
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
