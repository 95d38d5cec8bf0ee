"""Writes and checks golden files. Beside the results, one has a record of what gave them."""

import dataclasses
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from executorch_go import _compare, _trial
from executorch_go._diff import comparison
from executorch_go._engine.session import Session
from executorch_go._errors import BadValueError, Error
from executorch_go._files import store
from executorch_go._files.datamap import open_map, read_entries
from executorch_go._files.loaders import DataPaths
from executorch_go._files.source import FileSource
from executorch_go._keyword_inputs import by_position
from executorch_go._native import go, jobs
from executorch_go._native.messages import Fact
from executorch_go._native.runtime import Handle
from executorch_go._regression import isolated
from executorch_go._text import quoted
from executorch_go._torch_private import tree_leaves

_RUNTIMES = {"executorch_go": _trial.results_of, "executorch": isolated.results_of}
_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The results of a call, and what it was made of."""

    results: Mapping[str, Any]
    session: Session
    method: str
    inputs: list[Any]
    runtime: str

    def subject(self) -> Handle:
        program = self.session.program
        facts = [
            Fact("the runtime", f"{self.runtime} {importlib.metadata.version(self.runtime)}"),
            Fact("torch", str(torch.__version__)),
            Fact("the device", self.session.weights.device.type),
        ]
        given = self.session.check_inputs(self.method, self.inputs)
        return comparison.subject(
            program,
            program.method(self.method),
            facts=facts,
            live=self.session.live_weights(self.method),
            inputs={f"input.{position}": _as_tensor(value) for position, value in enumerate(given)},
        )


def outcome_of(program: _trial.Runnable, data: DataPaths, method: str, inputs: Any, runtime: str) -> Outcome:
    if runtime not in _RUNTIMES:
        raise BadValueError(f"runtime must be one of {quoted(_RUNTIMES)}, not {runtime!r}")
    session = _trial.session_of(program, data)
    listed = by_position(session.program, method, inputs) if isinstance(inputs, Mapping) else inputs
    given = tree_leaves(_trial.as_list(listed))
    return Outcome(_RUNTIMES[runtime](session, method, given), session, method, given, runtime)


def _as_tensor(value: Any) -> Tensor:
    """A golden file holds only tensors: a number has rank 0, and anything else is the UTF-8 of its repr."""
    if isinstance(value, Tensor):
        # Safetensors has no complex128.
        return torch.view_as_real(value) if value.dtype is torch.complex128 else value
    if type(value) in _SCALAR_DTYPES:
        return torch.tensor(value, dtype=_SCALAR_DTYPES[type(value)])
    return torch.tensor(list(repr(value).encode()), dtype=torch.uint8)


def write(outcome: Outcome, path: Path) -> None:
    golden = store.store_of({name: _as_tensor(value) for name, value in outcome.results.items()})
    subject = outcome.subject()
    recording = Handle(subject, golden)
    go.new_recording(recording, golden._handle, subject)
    jobs.finish(recording)
    store.make_folder(path.parent)
    golden._save(path, "safetensors")


def problems(outcome: Outcome, path: Path, rtol: float | None, atol: float | None) -> list[str]:
    """The lines of a failure, or none. Only a failure reads the record, and the weights."""
    source = FileSource(path)
    expected = {name: entry.tensor() for name, entry in read_entries(source).items()}
    actual = {name: _as_tensor(value) for name, value in outcome.results.items()}
    found = _compare.mismatches(actual, expected, rtol, atol)
    if not found:
        return []
    lines = _compare.summary(found, len(actual | expected), f"those in {str(path)!r}")
    try:
        recorded = Handle()
        go.open_recorded(recorded, open_map([source]))
        return [*go.causes_since_golden(comparison.compare(recorded, outcome.subject()).handle), *lines]
    except Error as failure:
        return [*lines, f"The golden file cannot tell the cause: {failure}."]
