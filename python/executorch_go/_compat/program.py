"""ExecuTorchProgram, its methods and its loaders."""

from typing import Any

import torch

from executorch_go._compat.meta import MethodMeta, Verification
from executorch_go._compat.module import Loaded, new_recorder
from executorch_go._compat.result import as_asked
from executorch_go._engine.delegates import NO_OPTIONS, BackendOptions, checked_options
from executorch_go._engine.session import Session
from executorch_go._engine.weights import Variables
from executorch_go._errors import Code, Error
from executorch_go._files.loaders import DataPaths, sources_of, whole_number, with_export
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Program
from executorch_go._files.source import BufferSource, FileSource, Source, StrPath


class ExecuTorchMethod:
    """A method with state of its own, apart from the buffers that the program's methods share."""

    def __init__(self, session: Session, name: str) -> None:
        self._session = session
        self._method = session.program.method(name)
        self._variables: Variables = {}
        self._inputs: list[Any] | None = None if self._method.inputs else []
        self._outputs: list[Any] | None = None
        session.runner(name, own=self._variables)

    def set_inputs(self, inputs: Any) -> None:
        """Planned inputs are copied, and the others borrowed."""
        inputs = self._session.listed_inputs(self._method.name, inputs)
        checked = self._session.check_inputs(self._method.name, inputs)
        self._inputs = [
            tensor.clone() if declared.planned else given
            for declared, given, tensor in zip(self._method.inputs, inputs, checked, strict=True)
        ]

    def execute(self) -> None:
        if self._inputs is None:
            raise Error(f"method {self._method.name!r} has no inputs yet; call set_inputs first", Code.INVALID_STATE)
        self._outputs = self._session.run(self._method.name, self._inputs, uncopied_from=0, own=self._variables)

    def get_outputs(self, clone_outputs: bool = True) -> list[Any]:
        if self._outputs is None:
            raise Error(f"method {self._method.name!r} has no outputs yet; call execute first", Code.INVALID_STATE)
        return as_asked([x.clone() if clone_outputs and isinstance(x, torch.Tensor) else x for x in self._outputs])

    def call(self, inputs: Any = (), clone_outputs: bool = True) -> list[Any]:
        with self._session.lock:
            self.set_inputs(inputs)
            self.execute()
            return self.get_outputs(clone_outputs)

    __call__ = call

    def get_attribute(self, name: str) -> torch.Tensor:
        """A named buffer or parameter itself. A constant comes as a private copy."""
        return self._session.attribute(self._method.name, name, self._variables)

    def method_meta(self) -> MethodMeta:
        return MethodMeta(self._method)


class ExecuTorchProgram(Loaded):
    def num_methods(self) -> int:
        return len(self._session.program.methods)

    def get_method_name(self, method_index: int) -> str:
        program = self._session.program
        if not 0 <= whole_number(method_index, "the index") < len(program.methods):
            raise Error(f"{program.name!r} has no method {method_index}: it has {len(program.methods)}")
        return list(program.methods)[method_index]

    def load_method(self, method_name: str) -> ExecuTorchMethod:
        return ExecuTorchMethod(self._session, method_name)


def _open(
    source: Source, data: object, enable_etdump: bool, debug_buffer_size: int, options: BackendOptions
) -> ExecuTorchProgram:
    recorder = new_recorder(enable_etdump, debug_buffer_size)
    program = Program(source, sources_of(data))
    return ExecuTorchProgram(
        Session(program, recorder=recorder, by_method=True, backend_options=checked_options(options))
    )


def _load_program(
    path: StrPath,
    enable_etdump: bool = False,
    debug_buffer_size: int = 0,
    program_verification: Verification = Verification.Minimal,
    data_path: DataPaths = None,
    backend_options: BackendOptions = NO_OPTIONS,
) -> ExecuTorchProgram:
    """Maps and verifies a .pte at once. `backend_options` go to its delegates, if it has any."""
    program_path, data = with_export(path, data_path)
    return _open(FileSource(program_path), data, enable_etdump, debug_buffer_size, backend_options)


def _load_program_from_buffer(
    buffer: BytesLike,
    enable_etdump: bool = False,
    debug_buffer_size: int = 0,
    program_verification: Verification = Verification.Minimal,
    data_path: DataPaths | BytesLike = None,
    backend_options: BackendOptions = NO_OPTIONS,
) -> ExecuTorchProgram:
    """Uses the buffer in place, and keeps it alive."""
    return _open(BufferSource(buffer), data_path, enable_etdump, debug_buffer_size, backend_options)
