"""Operators, backends, threads and the legacy profiler."""

from collections.abc import Mapping

import torch

from executorch_go._engine import executorch_runtime, operators
from executorch_go._errors import Error
from executorch_go._files.loaders import whole_number


def _get_operator_names() -> list[str]:
    """The operators that a program may use, those registered with torch.library included."""
    return operators.all_names()


def _get_registered_backend_names() -> list[str]:
    """Empty without the `delegates` extra."""
    runtime = executorch_runtime.find()
    return list(runtime._get_registered_backend_names()) if runtime else []


def _is_available(backend_name: str) -> bool:
    runtime = executorch_runtime.find()
    return bool(runtime and runtime._is_available(backend_name))


# ExecuTorch has this true only in a build whose tensors are ATen's throughout.
_uses_aten = False


def _set_option(backend_name: str, options: Mapping[str, bool | int | str]) -> None:
    """Sets a backend's options for the whole process. It needs ExecuTorch 1.6."""
    runtime = executorch_runtime.require_newer("_set_option")
    executorch_runtime.attempt("_set_option", lambda: runtime._set_option(backend_name, options))


def _get_option(backend_name: str, options: Mapping[str, bool | int | str]) -> dict[str, bool | int | str]:
    """A backend's values for the keys of `options`, whose own values give only the types."""
    runtime = executorch_runtime.require_newer("_get_option")
    return dict(executorch_runtime.attempt("_get_option", lambda: runtime._get_option(backend_name, options)))


def _unsafe_reset_threadpool(num_threads: int) -> None:
    """Sets PyTorch's thread count, which our kernels follow. As in ExecuTorch, 0 changes nothing."""
    if whole_number(num_threads, "num_threads") < 0:
        raise Error(f"num_threads must not be negative, and is {num_threads}")
    if num_threads:
        torch.set_num_threads(num_threads)
        runtime = executorch_runtime.in_use()
        if runtime:
            runtime._unsafe_reset_threadpool(num_threads)


def _threadpool_get_thread_count() -> int:
    return torch.get_num_threads()


def _create_profile_block(name: str, /) -> None:
    """Does nothing: ExecuTorch's wheels are built without this profiler. Use enable_etdump or torch.profiler."""


def _reset_profile_results() -> None:
    """Does nothing, like _create_profile_block."""


def _dump_profile_results() -> bytes:
    """Empty, as from ExecuTorch's wheels."""
    return b""
