"""Says whether a program and its data load together, without importing torch for ordinary programs."""

import contextlib
import functools
from collections.abc import Sequence

from executorch_go import _planning
from executorch_go._errors import Error
from executorch_go._files.loaders import sources_of, with_export
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource, StrPath
from executorch_go._native.messages import Method


def _check_method(program: Program, method: Method) -> None:
    if program.delegated or _planning.uncommon_operators([method]):
        from executorch_go._engine.plans.support import require_kernels

        require_kernels(program, method)
    if not program.delegated:
        program.plan(method, _planning.options_for([method]))


def problems_of(program: Program) -> list[str]:
    return [str(problem) for problem in program.problems(functools.partial(_check_method, program))]


def problems_on_executorch(program: Program) -> list[str]:
    """What the installed ExecuTorch would lack or misread."""
    from executorch_go._engine.delegates import executorch_runtime
    from executorch_go._engine.plans.support import require_in_runtime

    runtime = executorch_runtime.require("--runtime executorch")
    problems = [str(problem) for problem in program.problems(functools.partial(require_in_runtime, runtime, program))]
    # A damaged data file is among the problems already.
    with contextlib.suppress(Error):
        advice = "which ExecuTorch's runtime cannot read; `executorch-go convert` writes a .ptd that it can"
        problems += [f"{reason}, {advice}" for reason in program.unreadable_data()]
    return problems


def open_any(path: StrPath, data_paths: Sequence[StrPath]) -> Program:
    """Takes a .pte, a .bpte or an export's folder."""
    program_path, data = with_export(path, data_paths)
    source = FileSource(program_path)
    return Program(source, sources_of(data), bundled=source.identify().extension == "bpte")
