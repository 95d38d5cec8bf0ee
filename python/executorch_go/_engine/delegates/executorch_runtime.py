"""Reaches ExecuTorch's own runtime, even while install() stands in for it."""

import contextlib
import functools
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TypeVar

from executorch_go import _fork, _install
from executorch_go._errors import Code, Error
from executorch_go._quiet import without_logs
from executorch_go._text import printable

INSTALL_ADVICE = "install it with: pip install 'executorch_go[delegates]'"
# Importing one of these registers the operators of a namespace.
_LIBRARIES = {
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
    "quantized_decomposed": "executorch.kernels.quantized",
}
# As in "[method.cpp:123] the cause", with a level and a time before it in some releases.
_LOG_LINE = re.compile(r"^(?:\w [\d:.]+ executorch:|\[)(\w+)\.(?:cpp|h):\d+\] (.*)\n?", re.MULTILINE)
_IDLE_FILES = ("cpuinfo_utils", "threadpool")
_LINES_IN_AN_ERROR = 3

_stderr_lock = _fork.ProcessLock()
Result = TypeVar("Result")


@functools.cache
def _import(name: str) -> ModuleType:
    with without_logs():
        return _install.import_real(name)[0]


@functools.cache
def _imported() -> ModuleType:
    return _import("executorch.extension.pybindings.portable_lib")


def find() -> ModuleType | None:
    """None if the package is absent. One that is there but cannot be imported is an error."""
    try:
        return _imported()
    except ModuleNotFoundError as failure:
        if (failure.name or "").partition(".")[0] == "executorch":
            return None
        cause: Exception = failure
    except (ImportError, OSError) as failure:
        cause = failure
    raise Error(
        f"ExecuTorch's runtime cannot be imported: {cause}. It works only with the torch release that it was built for",
        Code.NOT_SUPPORTED,
    ) from cause


def require(purpose: str) -> ModuleType:
    runtime = find()
    if runtime is None:
        raise Error(f"{purpose} needs ExecuTorch's runtime; {INSTALL_ADVICE}", Code.NOT_SUPPORTED)
    return runtime


def require_newer(purpose: str) -> ModuleType:
    runtime = require(purpose)
    if not is_newer(runtime):
        raise Error(f"{purpose} needs ExecuTorch 1.6 or later", Code.NOT_SUPPORTED)
    return runtime


def is_newer(runtime: ModuleType) -> bool:
    """Whether it is 1.6 or later, which has backend options and takes a data file in every loader."""
    return hasattr(runtime, "_set_option")


def cuda_streams() -> ModuleType:
    require_newer("runtime.cuda")
    return _import("executorch.runtime.cuda")


def in_use() -> ModuleType | None:
    """The runtime, if something has needed it already."""
    return _imported() if _imported.cache_info().currsize else None


def import_libraries(operators: Iterable[str]) -> None:
    """Gives the runtime those of its optional kernels that some operators, or namespaces, are among."""
    _imported()
    for namespace in sorted({name.partition("::")[0] for name in operators} & _LIBRARIES.keys()):
        try:
            _import(_LIBRARIES[namespace])
        # A build that lacks the library fails an assertion.
        except (ImportError, OSError, AssertionError) as failure:
            message = f"ExecuTorch's {namespace}:: operators cannot be imported: {failure}"
            raise Error(message, Code.OPERATOR_MISSING) from failure


def attempt(action: str, work: Callable[[], Result]) -> Result:
    """Calls into the runtime. What that logs is dropped, or becomes part of the error."""
    try:
        with _catching_logs() as lines:
            return work()
    # Which of these it raises differs between releases.
    except (RuntimeError, TypeError, ValueError) as failure:
        number = re.search(r"0x:?([0-9a-fA-F]+)", str(failure))
        code = int(number.group(1), 16) if number else Code.INTERNAL
        # The first says what went wrong, and later ones where.
        causes = [line for line in lines if not line.startswith("arg ")]
        details = "".join(f"\n  {printable(line)}" for line in causes[:_LINES_IN_AN_ERROR])
        raise Error(f"{action} failed in ExecuTorch's runtime: {failure}{details}", code) from failure


class _Log(io.StringIO):
    def write(self, text: str) -> int:
        # The runtime aborts after such a line, so nothing would pass it on later.
        if "assert failed" in text:
            print(text, file=sys.__stderr__, flush=True)
        return super().write(text)


@contextlib.contextmanager
def _catching_logs() -> Iterator[list[str]]:
    """The runtime logs to sys.stderr. What other threads write there meanwhile is passed on."""
    lines: list[str] = []
    caught = _Log()
    with _stderr_lock.get():
        try:
            with contextlib.redirect_stderr(caught):
                yield lines
        finally:
            lines += [line for file, line in _LOG_LINE.findall(caught.getvalue()) if file not in _IDLE_FILES]
            others = _LOG_LINE.sub("", caught.getvalue())
            if others and sys.stderr:
                sys.stderr.write(others)
