"""Operators, backends, threads and the legacy profiler."""

from collections.abc import Mapping

import torch

from executorch_go._engine.delegates import executorch_runtime
from executorch_go._engine.operators import lookup
from executorch_go._errors import Error
from executorch_go._files.loaders import whole_number


def _get_operator_names() -> list[str]:
    """Lists the out variants and in-place operators that can run, including those registered with `torch.library`.

    Returns:
        The sorted names, such as `"aten::add.out"`.
    """
    return lookup.all_names()


def _get_registered_backend_names() -> list[str]:
    """Lists the backends that the installed ExecuTorch has for running delegates.

    Returns:
        Names such as `"XnnpackBackend"`. The list is empty if ExecuTorch is not installed.

    Raises:
        Error: If ExecuTorch is installed, but cannot be imported.
    """
    runtime = executorch_runtime.find()
    return list(runtime._get_registered_backend_names()) if runtime else []


def _is_available(backend_name: str) -> bool:
    """Tells whether a backend can run delegates here. None can if ExecuTorch is not installed.

    Args:
        backend_name: The name of the backend, such as `"XnnpackBackend"`.

    Raises:
        Error: If ExecuTorch is installed, but cannot be imported.
    """
    runtime = executorch_runtime.find()
    return bool(runtime and runtime._is_available(backend_name))


_uses_aten = False
"""Always False. In ExecuTorch, it is true only in a build whose tensors are ATen's throughout."""


def _set_option(backend_name: str, options: Mapping[str, bool | int | str]) -> None:
    """Sets options of one of ExecuTorch's backends for the whole process.

    Args:
        backend_name: The name of the backend.
        options: The new values, by the options' names.

    Raises:
        Error: If ExecuTorch 1.6 or later is not installed, or it refuses the backend or an option.
    """
    runtime = executorch_runtime.require_newer("_set_option")
    executorch_runtime.attempt("_set_option", lambda: runtime._set_option(backend_name, options))


def _get_option(backend_name: str, options: Mapping[str, bool | int | str]) -> dict[str, bool | int | str]:
    """Reads options of one of ExecuTorch's backends.

    Args:
        backend_name: The name of the backend.
        options: The names of the options to read, each with any value of that option's type.

    Returns:
        The current values, by the options' names.

    Raises:
        Error: If ExecuTorch 1.6 or later is not installed, or it refuses the backend or an option.
    """
    runtime = executorch_runtime.require_newer("_get_option")
    return dict(executorch_runtime.attempt("_get_option", lambda: runtime._get_option(backend_name, options)))


def _unsafe_reset_threadpool(num_threads: int) -> None:
    """Sets the number of threads that kernels use, for the whole process.

    It calls `torch.set_num_threads`. If ExecuTorch's runtime is in use already, its thread pool is resized too.

    Args:
        num_threads: The number of threads. As in ExecuTorch, 0 changes nothing.

    Raises:
        Error: If the number is negative.
        TypeError: If it is not an integer.
    """
    if whole_number(num_threads, "num_threads") < 0:
        raise Error(f"num_threads must not be negative, and is {num_threads}")
    if num_threads:
        torch.set_num_threads(num_threads)
        runtime = executorch_runtime.in_use()
        if runtime:
            runtime._unsafe_reset_threadpool(num_threads)


def _threadpool_get_thread_count() -> int:
    """Returns the number of threads that kernels use, which is `torch.get_num_threads()`."""
    return torch.get_num_threads()


def _create_profile_block(name: str, /) -> None:
    """Does nothing, as in ExecuTorch's wheels, which are built without this older profiler.

    To profile a program, use `torch.profiler`, or load it with `enable_etdump=True`.

    Args:
        name: Accepted for compatibility, and not used.
    """


def _reset_profile_results() -> None:
    """Does nothing. It belongs to the same older profiler as `_create_profile_block`."""


def _dump_profile_results() -> bytes:
    """Returns empty bytes. It belongs to the same older profiler as `_create_profile_block`."""
    return b""
