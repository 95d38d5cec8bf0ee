"""Runs a case on ExecuTorch's own runtime, in a process of its own, since its kernels abort on what they cannot do."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from executorch_go._diff import comparison
from executorch_go._engine.delegates import executorch_runtime, runtime_files
from executorch_go._engine.delegates.delegated_runner import NO_OPTIONS, DelegatedProgram, DelegatedRunner
from executorch_go._engine.plans.support import require_in_runtime
from executorch_go._engine.session import Session
from executorch_go._errors import Code, Error
from executorch_go._files.program import open_program
from executorch_go._text import printable, quoted
from executorch_go._trial import by_name

_REQUEST, _REPLY = "request.pt", "reply.pt"
_LINES_OF_A_CRASH = 5


def results_of(session: Session, name: str, inputs: list[Any]) -> dict[str, Any]:
    program = session.usable_program()
    method = program.method(name)
    program.check_data([method])
    given = [_plain_copy(value) for value in session.check_inputs(name, inputs)]
    with runtime_files.paths_of(program, _replaced(session, name), session) as paths:
        reply = _ask_a_child({"paths": paths, "method": name, "inputs": given}, program.where(method))
    if "error" in reply:
        raise Error(reply["error"].replace(repr(paths[0]), repr(program.name)), reply["code"])
    return by_name(method, reply["outputs"])


def _plain_copy(value: object) -> object:
    """Saving a view would write all of its base."""
    return value.detach().cpu().as_subclass(Tensor).clone() if isinstance(value, Tensor) else value


def _ask_a_child(request: dict[str, object], where: str) -> Any:
    # The child must find the packages that this process does, wherever the test run got them.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(request, Path(folder, _REQUEST))
        command = [sys.executable, "-m", __name__, folder]
        child = subprocess.run(command, env=environment, capture_output=True, check=False)
        if child.returncode:
            raise Error(f"ExecuTorch's runtime crashed in {where}: {_last_words(child)}", Code.INTERNAL)
        return torch.load(Path(folder, _REPLY), weights_only=True)


def _replaced(session: Session, name: str) -> dict[str, Tensor]:
    """The weights of a loaded module that are no longer those of its files."""
    program, live = session.program, session.live_weights(name)
    method = program.method(name)
    report = comparison.compare(
        comparison.subject(program, method), comparison.subject(program, method, live=live)
    ).report
    inside = [change.key for change in report.keys if change.key not in program.entries()]
    if inside:
        raise Error(
            f"ExecuTorch's runtime reads {quoted(inside[:3])} from {program.name!r}, and the module has changed them; "
            "export it with its weights in a .ptd",
            Code.NOT_SUPPORTED,
        )
    return {change.key: live[change.key] for change in report.keys}


def _last_words(child: "subprocess.CompletedProcess[bytes]") -> str:
    ending = signal.strsignal(-child.returncode) if child.returncode < 0 else f"exit code {child.returncode}"
    lines = child.stderr.decode(errors="replace").splitlines()[-_LINES_OF_A_CRASH:]
    return "\n  ".join([str(ending), *map(printable, lines)])


def _outputs_for(paths: list[str], method: str, inputs: list[Any]) -> list[Any]:
    runtime = executorch_runtime.require('runtime="executorch"')
    program = open_program(paths[0], paths[1:])
    declared = program.method(method)
    require_in_runtime(runtime, program, declared)
    loaded = DelegatedProgram(runtime, program, {}, by_method=False, options=NO_OPTIONS)
    return DelegatedRunner(loaded, declared).run(inputs, None, None)


def _serve(folder: str) -> None:
    reply: dict[str, object]
    try:
        reply = {"outputs": _outputs_for(**torch.load(Path(folder, _REQUEST), weights_only=True))}
    except Error as failure:
        reply = {"error": str(failure), "code": failure.code}
    torch.save(reply, Path(folder, _REPLY))


if __name__ == "__main__":
    _serve(sys.argv[1])
