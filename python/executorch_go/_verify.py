"""Says whether a program and its data load together, without importing torch for ordinary programs."""

import functools
import importlib.resources
from collections.abc import Sequence

from executorch_go._errors import Error
from executorch_go._files.program import Method, Program
from executorch_go._files.source import FileSource, StrPath


def common_operators() -> set[str]:
    """Operators that are known to bind, as a test checks."""
    return set(importlib.resources.files("executorch_go").joinpath("common_operators.txt").read_text().split())


def _check_method(program: Program, method: Method) -> None:
    if program.delegated or not common_operators().issuperset(method.operators):
        from executorch_go._engine.session import require_kernels

        if require_kernels(program, method):
            return
    program.lower(method)


def problems(path: StrPath, data_paths: Sequence[StrPath]) -> list[str]:
    try:
        source = FileSource(path)
        program = Program(source, [FileSource(item) for item in data_paths], bundled=source.identify()[0] == "bpte")
    except Error as failure:
        return [str(failure)]
    return [str(problem) for problem in program.problems(functools.partial(_check_method, program))]
