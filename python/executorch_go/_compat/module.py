"""ExecuTorchModule and its loaders."""

from collections.abc import Sequence
from typing import Any

from executorch_go._compat.meta import MethodMeta, Verification
from executorch_go._compat.result import as_asked
from executorch_go._engine.observers import Recorder
from executorch_go._engine.session import Session
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files.loaders import (
    Closing,
    DataPaths,
    PyDataLoader,
    source_of,
    sources_of,
    whole_number,
    with_export,
)
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Program
from executorch_go._files.source import BufferSource, FileSource, Source, StrPath


def new_recorder(enable_etdump: bool, debug_buffer_size: int) -> Recorder | None:
    if whole_number(debug_buffer_size, "debug_buffer_size") < 0:
        raise BadTypeError(f"debug_buffer_size must not be negative, and is {debug_buffer_size}")
    return Recorder(debug_buffer_size) if enable_etdump else None


class Loaded(Closing):
    """What ExecuTorchModule and ExecuTorchProgram have in common."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def method_meta(self, method_name: str) -> MethodMeta:
        return MethodMeta(self._session.program.method(method_name))

    def has_etdump(self) -> bool:
        return self._session.records

    def write_etdump_result_to_file(self, path: StrPath, debug_buffer_path: StrPath | None = None) -> None:
        """Writes the events since the last write, for ExecuTorch's Inspector."""
        self._session.write_etdump(path, debug_buffer_path)

    def close(self) -> None:
        """Releases the files and the state. Tensors that were returned stay valid."""
        self._session.close()


class ExecuTorchModule(Loaded):
    """A program whose methods load when first called. Calls from several threads take turns."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._last_inputs: dict[str, list[Any]] = {}

    def method_names(self) -> list[str]:
        return list(self._session.program.methods)

    def run_method(self, method_name: str, inputs: Any = (), clone_outputs: bool = True) -> list[Any]:
        """With `clone_outputs=False`, an output that is a parameter or a buffer is that tensor itself."""
        given = self._session.listed_inputs(method_name, inputs)
        outputs = self._session.run(method_name, given, uncopied_from=None if clone_outputs else 0)
        self._last_inputs[method_name] = given
        return as_asked(outputs)

    def forward(self, inputs: Any = (), clone_outputs: bool = True) -> list[Any]:
        return self.run_method("forward", inputs, clone_outputs)

    def __call__(self, inputs: Any = (), clone_outputs: bool = True) -> list[Any]:
        return self.run_method("forward", inputs, clone_outputs)

    def plan_execute(self, method_name: str, clone_outputs: bool = True) -> list[Any]:
        """Runs a method again on the inputs of its last call."""
        if self._session.program.method(method_name).inputs and method_name not in self._last_inputs:
            raise Error(f"method {method_name!r} has not been given inputs; call run_method first", Code.INVALID_STATE)
        return self.run_method(method_name, self._last_inputs.get(method_name, ()), clone_outputs)

    def close(self) -> None:
        super().close()
        self._last_inputs = {}


def open_module(
    source: Source, data: object, enable_etdump: bool = False, debug_buffer_size: int = 0, *, bundled: bool = False
) -> ExecuTorchModule:
    """As in ExecuTorch, only a path that cannot be opened fails at once."""
    sources = sources_of(data)
    program: Program | Error
    try:
        program = Program(source, sources, bundled)
    except Error as failure:
        program = Error(str(failure), failure.code)
    return ExecuTorchModule(Session(program, recorder=new_recorder(enable_etdump, debug_buffer_size)))


def _load_for_executorch(
    program_path: StrPath,
    data_path: DataPaths = None,
    enable_etdump: bool = False,
    debug_buffer_size: int = 0,
    program_verification: Verification = Verification.InternalConsistency,
) -> ExecuTorchModule:
    """Maps a .pte and any data files, or an export's folder."""
    path, data = with_export(program_path, data_path)
    return open_module(FileSource(path), data, enable_etdump, debug_buffer_size)


def _load_for_executorch_from_buffer(
    buffer: BytesLike,
    data_map_buffer: BytesLike | Sequence[BytesLike] | None = None,
    enable_etdump: bool = False,
    debug_buffer_size: int = 0,
    program_verification: Verification = Verification.InternalConsistency,
) -> ExecuTorchModule:
    """Uses the buffers in place, and keeps them alive."""
    return open_module(BufferSource(buffer), data_map_buffer, enable_etdump, debug_buffer_size)


def _load_for_executorch_from_data_loader(
    loader: PyDataLoader, data_path: DataPaths = None, enable_etdump: bool = False, debug_buffer_size: int = 0
) -> ExecuTorchModule:
    """`data_path` takes loaders too."""
    if not isinstance(loader, PyDataLoader):
        raise BadTypeError(f"expected an MmapDataLoader, FileDataLoader or BufferDataLoader, not {type_name(loader)}")
    return open_module(source_of(loader), data_path, enable_etdump, debug_buffer_size)
