"""Says whether this process has all that a method needs."""

from types import ModuleType

from executorch_go._engine.delegates import executorch_runtime
from executorch_go._engine.operators import lookup
from executorch_go._errors import Code, Error
from executorch_go._files.program import Program
from executorch_go._native.messages import Method
from executorch_go._text import quoted

_MOST_ARENA_BYTES = 2**40


def require_kernels(program: Program, method: Method, device_type: str = "cpu") -> None:
    """Raises one error with all that a method lacks."""
    runtime = executorch_runtime.find() if program.delegated else None
    if runtime is not None:
        require_in_runtime(runtime, program, method)
        return
    _refuse_lacks(
        program.where(method),
        lacking=lookup.missing(method.operators, device_type),
        why_lacking=f"are refused, or not registered with torch.library for device {device_type!r}",
        backends=list(method.backends),
        why_no_backends=f"need ExecuTorch's runtime ({executorch_runtime.INSTALL_ADVICE})",
    )


def require_in_runtime(runtime: ModuleType, program: Program, method: Method) -> None:
    """The same for ExecuTorch's own runtime, after it has been given the libraries that the method needs."""
    if method.arena_bytes > _MOST_ARENA_BYTES:
        raise Error(
            f"{program.where(method)} cannot run: ExecuTorch's runtime would allocate {method.arena_bytes >> 40:,} TiB "
            "for its largest inputs. Export it with a lower --max-length and --max-batch",
            Code.MEMORY_ALLOCATION_FAILED,
        )
    executorch_runtime.import_libraries(method.operators)
    _refuse_lacks(
        program.where(method),
        lacking=sorted(method.operators.keys() - set(runtime._get_operator_names())),
        why_lacking="ExecuTorch's runtime lacks",
        backends=[name for name in method.backends if "\0" in name or not runtime._is_available(name)],
        why_no_backends="this build of ExecuTorch lacks",
    )


def _refuse_lacks(
    where: str, *, lacking: list[str], why_lacking: str, backends: list[str], why_no_backends: str
) -> None:
    problems = []
    if backends:
        problems.append(f"it delegates to the backends {quoted(backends)}, which {why_no_backends}")
    if lacking:
        problems.append(f"it needs {len(lacking)} operators that {why_lacking}: {quoted(lacking)}")
    if problems:
        code = Code.OPERATOR_MISSING if lacking else Code.NOT_FOUND
        raise Error(f"{where} cannot run: {'; and '.join(problems)}", code)
