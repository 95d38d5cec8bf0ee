"""The interface of `executorch.runtime`."""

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
from executorch_go._engine import executorch_runtime
from executorch_go._engine.delegates import BackendOptions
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
    def __init__(self, method: ExecuTorchMethod) -> None:
        self._method = method

    def execute(self, inputs: Sequence[Any], clone_outputs: bool = True) -> Sequence[Any]:
        return self._method(inputs, clone_outputs)

    @property
    def metadata(self) -> MethodMeta:
        return self._method.method_meta()


class Program:
    def __init__(self, program: ExecuTorchProgram, data: bytes | None = None) -> None:
        """`data` is accepted for compatibility: the program keeps its own bytes alive."""
        self._program = program
        self._loaded: dict[str, Method] = {}

    @property
    def method_names(self) -> set[str]:
        return set(map(self._program.get_method_name, range(self._program.num_methods())))

    def load_method(self, name: str) -> Method:
        """Returns the same object for each call with a name."""
        if name not in self._loaded:
            if name not in self.method_names:
                raise BadKeyError(f"there is no method {name!r}; the methods are {quoted(sorted(self.method_names))}")
            self._loaded.setdefault(name, Method(self._program.load_method(name)))
        return self._loaded[name]

    def metadata(self, method_name: str) -> MethodMeta:
        return self._program.method_meta(method_name)

    def write_etdump_result_to_file(self, etdump_path: StrPath, debug_buffer_path: StrPath | None = None) -> None:
        self._program.write_etdump_result_to_file(etdump_path, debug_buffer_path)


class BackendRegistry:
    def __init__(self, legacy_module: ModuleType) -> None:
        self._loaders = legacy_module

    @property
    def registered_backend_names(self) -> list[str]:
        return list(self._loaders._get_registered_backend_names())

    def is_available(self, backend_name: str) -> bool:
        return bool(self._loaders._is_available(backend_name))

    def set_option(self, backend_name: str, options: Mapping[str, bool | int | str]) -> None:
        """Sets options for the whole process. It needs ExecuTorch 1.6."""
        self._loaders._set_option(backend_name, options)

    def get_option(self, backend_name: str, options: Mapping[str, bool | int | str]) -> dict[str, bool | int | str]:
        """The values for the keys of `options`, whose own values give only the types."""
        return dict(self._loaders._get_option(backend_name, options))


class OperatorRegistry:
    def __init__(self, legacy_module: ModuleType) -> None:
        self._loaders = legacy_module

    @property
    def operator_names(self) -> set[str]:
        return set(self._loaders._get_operator_names())


class Runtime:
    def __init__(self, *, legacy_module: ModuleType) -> None:
        self._loaders = legacy_module
        self.backend_registry = BackendRegistry(legacy_module)
        self.operator_registry = OperatorRegistry(legacy_module)

    @staticmethod
    @functools.cache
    def get() -> "Runtime":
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
        """Takes a path, a bytes-like object or an open binary file."""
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
