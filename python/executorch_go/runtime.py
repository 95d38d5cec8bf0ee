"""A replacement for the module `executorch.runtime`. Start with `Runtime.get().load_program(path)`.

`ExecuTorchResult`, `MethodMeta` and `Verification` can be imported from here too. `runtime.cuda` is ExecuTorch's own
module of that name, and needs ExecuTorch 1.6.
"""

import functools
import mmap
import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, BinaryIO

import executorch_go
from executorch_go._compat.meta import MethodMeta, Verification
from executorch_go._compat.program import ExecuTorchMethod, ExecuTorchProgram
from executorch_go._compat.result import ExecuTorchResult
from executorch_go._engine.delegates import executorch_runtime
from executorch_go._engine.delegates.delegated_runner import BackendOptions
from executorch_go._errors import BadAttributeError, BadKeyError, Error
from executorch_go._files.loaders import DataPaths
from executorch_go._files.memory import BytesLike
from executorch_go._files.source import StrPath
from executorch_go._text import quoted

__all__ = [
    "BackendRegistry",
    "ExecuTorchResult",
    "Method",
    "MethodMeta",
    "OperatorRegistry",
    "Program",
    "Runtime",
    "Verification",
]


class Method:
    """A method that is ready to run. `Program.load_method` gives one."""

    def __init__(self, method: ExecuTorchMethod) -> None:
        self._method = method

    def execute(self, inputs: Sequence[Any], clone_outputs: bool = True) -> Sequence[Any]:
        """Runs the method.

        Args:
            inputs: The method's inputs, as a list or tuple. A single tensor needs no list. NumPy arrays, DLPack objects
                and buffers can stand in for tensors.
            clone_outputs: Whether to copy the output tensors. If not, an output that is a parameter or a buffer is the
                live tensor, which later calls may change.

        Returns:
            All of the method's outputs. A joint graph gives its user outputs, then its gradients, and then its
            parameters.

        Raises:
            Error: If an input is of the wrong kind, an operator fails, or a file has changed since it was loaded.
            TypeError: If the inputs are not a sequence, or there are too many or too few.
            ValueError: If a tensor has the wrong dtype or shape.
        """
        return self._method(inputs, clone_outputs)

    @property
    def metadata(self) -> MethodMeta:
        """The description of the method's inputs and outputs."""
        return self._method.method_meta()


class Program:
    """A verified program, whose methods are loaded on request. `Runtime.load_program` makes one."""

    def __init__(self, program: ExecuTorchProgram, data: bytes | None = None) -> None:
        """`data` is accepted for compatibility: the program keeps its own bytes alive."""
        self._program = program
        self._loaded: dict[str, Method] = {}

    @property
    def method_names(self) -> set[str]:
        """The names of the program's methods."""
        return set(map(self._program.get_method_name, range(self._program.num_methods())))

    def load_method(self, name: str) -> Method:
        """Makes a method ready to run.

        Args:
            name: The name of the method.

        Returns:
            The method. Each call with the same name gives the same object, and so the same state.

        Raises:
            Error: If the method needs data, operators or backends that are missing.
            KeyError: If there is no such method.
        """
        if name not in self._loaded:
            if name not in self.method_names:
                raise BadKeyError(f"there is no method {name!r}; the methods are {quoted(sorted(self.method_names))}")
            self._loaded.setdefault(name, Method(self._program.load_method(name)))
        return self._loaded[name]

    def metadata(self, method_name: str) -> MethodMeta:
        """Describes a method's inputs and outputs, without loading the method.

        Args:
            method_name: The name of the method.

        Raises:
            Error: If there is no such method.
        """
        return self._program.method_meta(method_name)

    def write_etdump_result_to_file(self, etdump_path: StrPath, debug_buffer_path: StrPath | None = None) -> None:
        """Writes the profile of the calls so far as an ETDump, and starts a new recording.

        Args:
            etdump_path: The file for the operators' times, which ExecuTorch's `Inspector` reads.
            debug_buffer_path: The file for the operators' results, which are recorded if the program was loaded with a
                `debug_buffer_size`.

        Raises:
            Error: If the program was loaded without `enable_etdump`, a file cannot be written, or `debug_buffer_path`
                is given and the results did not fit in `debug_buffer_size`.
        """
        self._program.write_etdump_result_to_file(etdump_path, debug_buffer_path)


class BackendRegistry:
    """The backends that the installed ExecuTorch has for running delegates. It is `Runtime.backend_registry`."""

    def __init__(self, legacy_module: ModuleType) -> None:
        self._loaders = legacy_module

    @property
    def registered_backend_names(self) -> list[str]:
        """The names of the backends. The list is empty if ExecuTorch is not installed.

        Raises:
            Error: If ExecuTorch is installed, but cannot be imported.
        """
        return list(self._loaders._get_registered_backend_names())

    def is_available(self, backend_name: str) -> bool:
        """Tells whether a backend can run delegates here. None can if ExecuTorch is not installed.

        Args:
            backend_name: The name of the backend, such as `"XnnpackBackend"`.

        Raises:
            Error: If ExecuTorch is installed, but cannot be imported.
        """
        return bool(self._loaders._is_available(backend_name))

    def set_option(self, backend_name: str, options: Mapping[str, bool | int | str]) -> None:
        """Sets a backend's options for the whole process.

        Args:
            backend_name: The name of the backend.
            options: The new values, by the options' names.

        Raises:
            Error: If ExecuTorch 1.6 or later is not installed, or it refuses the backend or an option.
        """
        self._loaders._set_option(backend_name, options)

    def get_option(self, backend_name: str, options: Mapping[str, bool | int | str]) -> dict[str, bool | int | str]:
        """Reads a backend's options.

        Args:
            backend_name: The name of the backend.
            options: The names of the options to read, each with any value of that option's type.

        Returns:
            The current values, by the options' names.

        Raises:
            Error: If ExecuTorch 1.6 or later is not installed, or it refuses the backend or an option.
        """
        return dict(self._loaders._get_option(backend_name, options))


class OperatorRegistry:
    """The operators that programs can use. It is `Runtime.operator_registry`."""

    def __init__(self, legacy_module: ModuleType) -> None:
        self._loaders = legacy_module

    @property
    def operator_names(self) -> set[str]:
        """The names of the out variants and in-place operators that can run, such as `"aten::add.out"`."""
        return set(self._loaders._get_operator_names())


class Runtime:
    """Loads programs, and tells which operators and backends they can use. `Runtime.get` gives it.

    Attributes:
        backend_registry (BackendRegistry): The backends that can run delegates.
        operator_registry (OperatorRegistry): The operators that programs can use.
    """

    def __init__(self, *, legacy_module: ModuleType) -> None:
        self._loaders = legacy_module
        self.backend_registry = BackendRegistry(legacy_module)
        self.operator_registry = OperatorRegistry(legacy_module)

    @staticmethod
    @functools.cache
    def get() -> "Runtime":
        """Returns the runtime that the whole process shares."""
        return Runtime(legacy_module=executorch_go)

    def load_program(
        self,
        data: StrPath | BinaryIO | BytesLike,
        *,
        verification: Verification = Verification.InternalConsistency,
        enable_etdump: bool = False,
        debug_buffer_size: int = 0,
        data_path: DataPaths = None,
        backend_options: BackendOptions | None = None,
    ) -> Program:
        """Loads a program, and verifies it at once.

        Args:
            data: The path of a `.pte` file or of a folder that `export` made, the contents of a `.pte` file, or an open
                binary file. Contents are not copied, so do not change them afterwards.
            verification: Accepted for compatibility. The whole file is verified at either level.
            enable_etdump: Whether to record the time of each operator, for `write_etdump_result_to_file`. Operators are
                then not fused, so calls are slower.
            debug_buffer_size: The most bytes of operators' results to record as well. It has an effect only with
                `enable_etdump`.
            data_path: The program's data files: a path, a loader or a list of them. A path may name a `.ptd` file, a
                `.safetensors` file or a checkpoint's folder.
            backend_options: Options for the program's delegates, as a dict of options for each backend's name. By
                default there are none. They need ExecuTorch 1.6, and a program without delegates ignores them.

        Raises:
            Error: If a path cannot be opened, or the program is invalid.
            TypeError: If `data` or `backend_options` has the wrong type, or `debug_buffer_size` is negative.
        """
        load = self._loaders._load_program_from_buffer
        if isinstance(data, str | os.PathLike):
            load = self._loaders._load_program
        elif hasattr(data, "read") and not isinstance(data, mmap.mmap):
            data = data.read()
        return Program(load(data, enable_etdump, debug_buffer_size, verification, data_path, backend_options or {}))


def __getattr__(name: str) -> ModuleType:
    """`cuda` is ExecuTorch's own, since its streams matter only to its CUDA delegates."""
    if name != "cuda":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return executorch_runtime.cuda_streams()
    except Error as failure:
        raise BadAttributeError(str(failure), failure.code) from None
