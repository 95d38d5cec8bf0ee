"""ExecuTorchModule and its loaders."""

from collections.abc import Sequence
from typing import Any

from executorch_go._compat.meta import MethodMeta, Verification
from executorch_go._compat.result import as_asked
from executorch_go._engine.session import Session
from executorch_go._engine.steps.observers import Recorder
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
        """Describes a method's inputs and outputs, without loading the method.

        Args:
            method_name: The name of the method.

        Raises:
            Error: If there is no such method, or the program is invalid or closed.
        """
        return MethodMeta(self._session.program.method(method_name))

    def has_etdump(self) -> bool:
        """Returns whether the program was loaded with `enable_etdump=True`."""
        return self._session.records

    def write_etdump_result_to_file(self, path: StrPath, debug_buffer_path: StrPath | None = None) -> None:
        """Writes the profile of the calls so far as an ETDump, and starts a new recording.

        ExecuTorch's `Inspector` reads the files.

        Args:
            path: The file for the operators' times.
            debug_buffer_path: The file for the operators' results, which are recorded if the program was loaded with a
                `debug_buffer_size`.

        Raises:
            Error: If the program was loaded without `enable_etdump`, a file cannot be written, or `debug_buffer_path`
                is given and the results did not fit in `debug_buffer_size`.
        """
        self._session.write_etdump(path, debug_buffer_path)

    def close(self) -> None:
        """Releases the files and the state, once any running call has ended. Tensors that were returned stay valid."""
        self._session.close()


class ExecuTorchModule(Loaded):
    """A loaded program whose methods are called by name, as with ExecuTorch's class of this name.

    `_load_for_executorch` and the loaders named after it make one. Each method is loaded when it is first called, and
    calls from several threads take turns. Calling the module runs `forward`, and a `with` block closes it at the end.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._last_inputs: dict[str, list[Any]] = {}

    def method_names(self) -> list[str]:
        """Lists the names of the program's methods.

        As in ExecuTorch, that includes the `__et_training_` methods that the exporter adds to describe a joint graph.

        Raises:
            Error: If the program is invalid, or the module is closed.
        """
        return list(self._session.program.methods)

    def run_method(self, method_name: str, inputs: Any = (), clone_outputs: bool = True) -> list[Any]:
        """Runs a method.

        Args:
            method_name: The name of the method.
            inputs: The method's inputs, as a list or tuple. A single tensor needs no list. NumPy arrays, DLPack objects
                and buffers can stand in for tensors.
            clone_outputs: Whether an output that is a parameter or a buffer is copied. If not, you get the live tensor,
                which later calls may change.

        Returns:
            All of the method's outputs. A joint graph gives its user outputs, then its gradients, and then its
            parameters.

        Raises:
            Error: If the method does not exist, cannot be loaded or fails. That includes an invalid program, missing
                data or operators, a file that has changed, and a closed module.
            TypeError: If the inputs are not a sequence, or there are too many or too few.
            ValueError: If a tensor has the wrong dtype or shape.
        """
        given = self._session.listed_inputs(method_name, inputs)
        outputs = self._session.run(method_name, given, uncopied_from=None if clone_outputs else 0)
        self._last_inputs[method_name] = given
        return as_asked(outputs)

    def forward(self, inputs: Any = (), clone_outputs: bool = True) -> list[Any]:
        """Runs the method named `forward`.

        Args:
            inputs: The method's inputs, as a list or tuple. A single tensor needs no list. NumPy arrays, DLPack objects
                and buffers can stand in for tensors.
            clone_outputs: Whether an output that is a parameter or a buffer is copied. If not, you get the live tensor,
                which later calls may change.

        Returns:
            All of the method's outputs, as from `run_method`.

        Raises:
            Error: In the same cases as `run_method`.
        """
        return self.run_method("forward", inputs, clone_outputs)

    def __call__(self, inputs: Any = (), clone_outputs: bool = True) -> list[Any]:
        """Does the same as `forward`."""
        return self.run_method("forward", inputs, clone_outputs)

    def plan_execute(self, method_name: str, clone_outputs: bool = True) -> list[Any]:
        """Runs a method again on the inputs of its last successful call.

        Those inputs were not copied, so the method sees any change that you have made to them since.

        Args:
            method_name: The name of the method.
            clone_outputs: Whether an output that is a parameter or a buffer is copied. If not, you get the live tensor,
                which later calls may change.

        Returns:
            All of the method's outputs, as from `run_method`.

        Raises:
            Error: If the method takes inputs and has not been called yet, and in the same cases as `run_method`.
        """
        if self._session.program.method(method_name).inputs and method_name not in self._last_inputs:
            raise Error(f"method {method_name!r} has not been given inputs; call run_method first", Code.INVALID_STATE)
        return self.run_method(method_name, self._last_inputs.get(method_name, ()), clone_outputs)

    def close(self) -> None:
        """Releases the files and the state, once any running call has ended. Tensors that were returned stay valid."""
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
    """Loads a program from a file, which is mapped into memory.

    As in ExecuTorch, an invalid program raises only when the module is first used, and missing or invalid data only
    when a method needs it. Use `load` to have everything checked at once.

    Args:
        program_path: A `.pte` file, or a folder that `export` made.
        data_path: The program's data files: a path, a loader or a list of them. A path may name a `.ptd` file, a
            `.safetensors` file or a checkpoint's folder. With an export's folder, it takes the place of the base.
        enable_etdump: Whether to record the time of each operator, for `write_etdump_result_to_file`. Operators are
            then not fused, so calls are slower.
        debug_buffer_size: The most bytes of operators' results to record as well. It has an effect only with
            `enable_etdump`.
        program_verification: Accepted for compatibility. The whole file is verified at either level.

    Raises:
        Error: If a path cannot be opened, or an export's base cannot be found.
        TypeError: If a path has the wrong type, or `debug_buffer_size` is negative.
    """
    path, data = with_export(program_path, data_path)
    return open_module(FileSource(path), data, enable_etdump, debug_buffer_size)


def _load_for_executorch_from_buffer(
    buffer: BytesLike,
    data_map_buffer: BytesLike | Sequence[BytesLike] | None = None,
    enable_etdump: bool = False,
    debug_buffer_size: int = 0,
    program_verification: Verification = Verification.InternalConsistency,
) -> ExecuTorchModule:
    """Loads a program from memory.

    The buffers are kept alive and not copied, so do not change them afterwards. As in ExecuTorch, an invalid program
    raises only when the module is first used.

    Args:
        buffer: The contents of a `.pte` file.
        data_map_buffer: The contents of a data file, or a list with those of several.
        enable_etdump: Whether to record the time of each operator, for `write_etdump_result_to_file`. Operators are
            then not fused, so calls are slower.
        debug_buffer_size: The most bytes of operators' results to record as well. It has an effect only with
            `enable_etdump`.
        program_verification: Accepted for compatibility. The whole file is verified at either level.

    Raises:
        TypeError: If a buffer is not bytes-like, or `debug_buffer_size` is negative.
    """
    return open_module(BufferSource(buffer), data_map_buffer, enable_etdump, debug_buffer_size)


def _load_for_executorch_from_data_loader(
    loader: PyDataLoader, data_path: DataPaths = None, enable_etdump: bool = False, debug_buffer_size: int = 0
) -> ExecuTorchModule:
    """Loads a program through a data loader, which decides how the file is read.

    The module stays valid after the loader is closed. As in ExecuTorch, an invalid program raises only when the module
    is first used.

    Args:
        loader: An `MmapDataLoader`, `FileDataLoader` or `BufferDataLoader` of a `.pte` file.
        data_path: The program's data files: a path, a loader or a list of them. A path may name a `.ptd` file, a
            `.safetensors` file or a checkpoint's folder.
        enable_etdump: Whether to record the time of each operator, for `write_etdump_result_to_file`. Operators are
            then not fused, so calls are slower.
        debug_buffer_size: The most bytes of operators' results to record as well. It has an effect only with
            `enable_etdump`.

    Raises:
        Error: If the loader is closed, or a data file cannot be opened.
        TypeError: If `loader` is not one of this package's loaders, or `debug_buffer_size` is negative.
    """
    if not isinstance(loader, PyDataLoader):
        raise BadTypeError(f"expected an MmapDataLoader, FileDataLoader or BufferDataLoader, not {type_name(loader)}")
    return open_module(source_of(loader), data_path, enable_etdump, debug_buffer_size)
