"""Runs two programs on the same inputs, and finds where they part."""

import math
import os
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from executorch_go._compare import mismatches
from executorch_go._diff import sketches
from executorch_go._diff.differences import FirstStep, OutputChange, Run
from executorch_go._diff.sketches import Sketcher
from executorch_go._engine.session import Session
from executorch_go._errors import Error
from executorch_go._files.datamap import read_entries
from executorch_go._files.program import Program
from executorch_go._model import keywords
from executorch_go._native import go
from executorch_go._native.messages import Gap, Method, PartingRequest, StepPair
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
    changes = _changes_by_step(before, after, go.step_pairs(comparison, method))
    rounding = max(before.rounding(), after.rounding())
    gaps = {instruction: _gap(change, rounding) for instruction, change in changes.items()}
    parting = go.find_parting(comparison, PartingRequest(method, gaps, outputs_differ=bool(outputs)))
    first_step = None
    if parting:
        change = changes.get(parting.instruction, math.inf)
        first_step = FirstStep(**msgspec.structs.asdict(parting), relative_change=_finite(change))
    return Run(method, steps_were_seen=not (old.delegated or new.delegated), first_step=first_step, outputs=outputs)


def _results(program: Program, name: str, inputs: Any, sketcher: Sketcher) -> dict[str, Any]:
    method = program.method(name)
    if isinstance(inputs, str | os.PathLike):
        inputs = _read_inputs(inputs, method)
    if isinstance(inputs, Mapping):
        inputs = keywords.flat_inputs(method, (), _with_defaults(inputs, method), program.where(method))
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


def _with_defaults(inputs: Mapping[str, Any], method: Method) -> Mapping[str, Any]:
    """For a language model, the tokens are enough."""
    names = method.signature.keywords.keys if method.signature.keywords else ()
    if "input_ids" not in inputs:
        return inputs
    ids = torch.as_tensor(inputs["input_ids"])
    defaults = {"attention_mask": torch.ones_like(ids), "labels": ids}
    return {name: value for name, value in defaults.items() if name in names} | dict(inputs, input_ids=ids)


def _changes_by_step(before: Sketcher, after: Sketcher, pairs: list[StepPair]) -> dict[int, float]:
    """By the new instructions. A view, or a step that a pass has dropped, has no sketch."""
    old, new = before.by_instruction, after.by_instruction
    seen = [pair for pair in pairs if old.get(pair.old) and new.get(pair.new)]
    return {pair.new: sketches.relative_change(old[pair.old], new[pair.new]) for pair in seen}


def _gap(change: float, rounding: float) -> Gap:
    if change > rounding:
        return Gap.REAL_GAP
    return Gap.ROUNDING_GAP if change else Gap.NO_GAP


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None
