"""Runs two programs on the same inputs, and finds where they part."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from executorch_go._compare import mismatches
from executorch_go._diff import sketches
from executorch_go._diff.sketches import Sketcher
from executorch_go._engine.session import Session
from executorch_go._errors import Error
from executorch_go._files.datamap import read_entries
from executorch_go._files.program import Program
from executorch_go._keyword_inputs import by_position
from executorch_go._native import go
from executorch_go._native.messages import Method, OutputChange, Run, StepPair
from executorch_go._native.runtime import Handle
from executorch_go._native.values import literal_of
from executorch_go._text import quoted
from executorch_go._trial import results_of


def run_both(old: Program, new: Program, comparison: Handle, method: str, inputs: Any) -> Run:
    """They run one after the other, a step for each instruction, and only sketches of the steps are kept."""
    before, after = Sketcher(), Sketcher()
    expected = _results(old, method, inputs, before)
    actual = _results(new, method, inputs, after)
    outputs = [OutputChange(each.name, _finite(each.relative), each.text) for each in mismatches(actual, expected)]
    distances = _distances(before, after, go.step_pairs(comparison, method))
    rounding = max(before.rounding(), after.rounding())
    first_step = go.find_parting(comparison, method, distances, rounding, outputs_differ=bool(outputs))
    return Run(method, steps_were_seen=not (old.delegated or new.delegated), first_step=first_step, outputs=outputs)


def _results(program: Program, name: str, inputs: Any, sketcher: Sketcher) -> dict[str, Any]:
    method = program.method(name)
    if isinstance(inputs, str | os.PathLike):
        inputs = _read_inputs(inputs, method)
    if isinstance(inputs, Mapping):
        inputs = by_position(program, name, inputs)
    session = Session(program, recorder=sketcher)
    return results_of(session, name, session.listed_inputs(name, inputs))


def _read_inputs(path: str | os.PathLike[str], method: Method) -> list[Any] | dict[str, Any]:
    entries = read_entries(path)
    keys = [f"input.{position}" for position in range(len(method.inputs))]
    if method.signature.keywords and not entries.keys() & keys:
        return {name: entry.tensor() for name, entry in entries.items()}
    declared = dict(zip(keys, method.inputs, strict=True))
    absent = [key for key, value in declared.items() if value.layout and key not in entries]
    if absent:
        raise Error(f"{os.fspath(path)!r} lacks the inputs {quoted(absent)}")
    return [entries[key].tensor() if value.layout else literal_of(value) for key, value in declared.items()]


def _distances(before: Sketcher, after: Sketcher, pairs: Sequence[StepPair]) -> dict[int, float]:
    """By the new instructions. A view, or a step that a pass has dropped, has no sketch."""
    old, new = before.by_instruction, after.by_instruction
    seen = [pair for pair in pairs if old.get(pair.old) and new.get(pair.new)]
    return {pair.new: min(sketches.relative_change(old[pair.old], new[pair.new]), sys.float_info.max) for pair in seen}


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None
