"""ExecuTorchProgram, its methods and its loaders."""

from typing import Any

import torch

from executorch_go._compat.meta import MethodMeta, Verification
from executorch_go._compat.module import Loaded, new_recorder
from executorch_go._compat.result import as_asked
from executorch_go._engine.delegates.delegated_runner import NO_OPTIONS, BackendOptions, checked_options
from executorch_go._engine.plans.weights import Variables
from executorch_go._engine.session import Session
from executorch_go._errors import Code, Error
from executorch_go._files.loaders import DataPaths, sources_of, whole_number, with_export
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Program
from executorch_go._files.source import BufferSource, FileSource, Source, StrPath


class ExecuTorchMethod:
    """One loaded method of an `ExecuTorchProgram`, from its `load_method`.

    It has its own parameters and buffers, apart from buffers that the program was exported to share. Calling it does
    the same as `call`.
    """

    def __init__(self, session: Session, name: str) -> None:
        self._session = session
        self._method = session.program.method(name)
        self._variables: Variables = {}
        self._inputs: list[Any] | None = None if self._method.inputs else []
        self._outputs: list[Any] | None = None
        session.runner(name, own=self._variables)

    def set_inputs(self, inputs: Any) -> None:
        """Checks the inputs, and keeps them for `execute`.

        A tensor that is memory-planned, as its `TensorInfo` tells, is copied now. Any other is read when the method
        runs.

        Args:
            inputs: The method's inputs, as a list or tuple. A single tensor needs no list. NumPy arrays, DLPack objects
                and buffers can stand in for tensors.

        Raises:
            Error: If an input is of the wrong kind or differs from a value that was fixed at export, or the program is
                closed.
            TypeError: If the inputs are not a sequence, or there are too many or too few.
            ValueError: If a tensor has the wrong dtype or shape.
        """
        inputs = self._session.listed_inputs(self._method.name, inputs)
        checked = self._session.check_inputs(self._method.name, inputs)
        self._inputs = [
            tensor.clone() if declared.planned else given
            for declared, given, tensor in zip(self._method.inputs, inputs, checked, strict=True)
        ]

    def execute(self) -> None:
        """Runs the method on the inputs from `set_inputs`, and keeps the outputs for `get_outputs`.

        Raises:
            Error: If the method takes inputs and none were set, an operator fails, a file has changed, or the program
                is closed.
        """
        if self._inputs is None:
            raise Error(f"method {self._method.name!r} has no inputs yet; call set_inputs first", Code.INVALID_STATE)
        self._outputs = self._session.run(self._method.name, self._inputs, uncopied_from=0, own=self._variables)

    def get_outputs(self, clone_outputs: bool = True) -> list[Any]:
        """Returns the outputs of the last successful run.

        Args:
            clone_outputs: Whether to copy the tensors. If not, an output that is a parameter or a buffer is the live
                tensor, which later calls may change.

        Raises:
            Error: If the method has not run yet.
        """
        if self._outputs is None:
            raise Error(f"method {self._method.name!r} has no outputs yet; call execute first", Code.INVALID_STATE)
        return as_asked([x.clone() if clone_outputs and isinstance(x, torch.Tensor) else x for x in self._outputs])

    def call(self, inputs: Any = (), clone_outputs: bool = True) -> list[Any]:
        """Sets the inputs, runs the method and returns its outputs, with no other thread's call in between.

        Args:
            inputs: The method's inputs, as a list or tuple. A single tensor needs no list. NumPy arrays, DLPack objects
                and buffers can stand in for tensors.
            clone_outputs: Whether to copy the output tensors, as in `get_outputs`.

        Returns:
            All of the method's outputs. A joint graph gives its user outputs, then its gradients, and then its
            parameters.

        Raises:
            Error: In the same cases as `set_inputs` and `execute`.
        """
        with self._session.lock:
            self.set_inputs(inputs)
            self.execute()
            return self.get_outputs(clone_outputs)

    __call__ = call

    def get_attribute(self, name: str) -> torch.Tensor:
        """Looks up a parameter, a buffer or a constant by the name that it has in the file.

        Args:
            name: The tensor's fully qualified name, such as `"layers.0.weight"`.

        Returns:
            The live tensor of a trainable parameter or a mutable buffer, so that writing to it affects later calls. A
            constant comes as a private copy.

        Raises:
            Error: If the method has no such tensor, the tensor has no value between calls, or the program is closed.
                Before ExecuTorch 1.6, a program with both delegates and data files gives only its constants.
        """
        return self._session.attribute(self._method.name, name, self._variables)

    def method_meta(self) -> MethodMeta:
        """Describes the method's inputs and outputs."""
        return MethodMeta(self._method)


class ExecuTorchProgram(Loaded):
    """A verified program whose methods are loaded one by one, as with ExecuTorch's class of this name.

    `_load_program` and `_load_program_from_buffer` make one. A `with` block closes it at the end.
    """

    def num_methods(self) -> int:
        """Returns the number of methods in the program.

        Raises:
            Error: If the program is closed.
        """
        return len(self._session.program.methods)

    def get_method_name(self, method_index: int) -> str:
        """Returns the name of a method.

        Args:
            method_index: The method's position in the file, counted from 0.

        Raises:
            Error: If there is no such method, or the program is closed.
        """
        program = self._session.program
        if not 0 <= whole_number(method_index, "the index") < len(program.methods):
            raise Error(f"{program.name!r} has no method {method_index}: it has {len(program.methods)}")
        return list(program.methods)[method_index]

    def load_method(self, method_name: str) -> ExecuTorchMethod:
        """Makes a method ready to run.

        Each call gives a new object with fresh state. In a program with delegates, the objects of one method share
        their state.

        Args:
            method_name: The name of the method.

        Raises:
            Error: If there is no such method, the program is closed, or the method needs data, operators or backends
                that are missing.
        """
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
    """Maps a program's file into memory, and verifies it at once.

    The contents of the data files are checked when a method that needs them is loaded.

    Args:
        path: A `.pte` file, or a folder that `export` made.
        enable_etdump: Whether to record the time of each operator, for `write_etdump_result_to_file`. Operators are
            then not fused, so calls are slower.
        debug_buffer_size: The most bytes of operators' results to record as well. It has an effect only with
            `enable_etdump`.
        program_verification: Accepted for compatibility. The whole file is verified at either level.
        data_path: The program's data files: a path, a loader or a list of them. A path may name a `.ptd` file, a
            `.safetensors` file or a checkpoint's folder. With an export's folder, it takes the place of the base.
        backend_options: Options for the program's delegates, as a dict of options for each backend's name. By default
            there are none. They need ExecuTorch 1.6, and a program without delegates ignores them.

    Raises:
        Error: If a path cannot be opened, an export's base cannot be found, or the program is invalid.
        TypeError: If a path or `backend_options` has the wrong type, or `debug_buffer_size` is negative.
    """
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
    """Loads a program from memory, and verifies it at once.

    Args:
        buffer: The contents of a `.pte` file. They are kept alive and not copied, so do not change them afterwards.
        enable_etdump: Whether to record the time of each operator, for `write_etdump_result_to_file`. Operators are
            then not fused, so calls are slower.
        debug_buffer_size: The most bytes of operators' results to record as well. It has an effect only with
            `enable_etdump`.
        program_verification: Accepted for compatibility. The whole file is verified at either level.
        data_path: The program's data files: a path, a loader, a buffer or a list of them.
        backend_options: Options for the program's delegates, as a dict of options for each backend's name. By default
            there are none. They need ExecuTorch 1.6, and a program without delegates ignores them.

    Raises:
        Error: If the program is invalid, or a data file cannot be opened.
        TypeError: If the buffer or `backend_options` has the wrong type, or `debug_buffer_size` is negative.
    """
    return _open(BufferSource(buffer), data_path, enable_etdump, debug_buffer_size, backend_options)
