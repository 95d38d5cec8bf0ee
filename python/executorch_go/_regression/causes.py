"""The lines that open a failure."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from executorch_go._diff import comparison, sentences
from executorch_go._engine.session import Session
from executorch_go._native import go, messages
from executorch_go._native.messages import Report

# So that each kind of cause is among the first five lines.
_PROGRAM_LINES, _WEIGHT_LINES = 2, 3


def since_golden(report: Report) -> list[str]:
    program = []
    for method in report.methods:
        if method.change == "changed":
            program += sentences.of_method(method)
        elif method.change == "dropped":
            program.append(f"the golden file is of method {method.name!r}")
    causes = [
        *_first("The inputs changed", sentences.of_tensors(report.inputs), 1),
        *_first("The program changed", program, _PROGRAM_LINES),
        *_first("The weights changed", sentences.of_tensors(report.keys), _WEIGHT_LINES),
    ]
    if causes:
        return causes
    others = "; ".join(map(sentences.of_fact, report.settings))
    guess = "so look to the processor, to random operators, or to state that earlier calls left"
    return [f"The inputs, the program and its weights are as they were, {f'but {others}' if others else guess}."]


def against_eager(session: Session, name: str, eager: Mapping[str, Tensor]) -> list[str]:
    """Compares the weights that the program names with the eager module's."""
    program = session.program
    method = program.method(name)
    names = list(dict.fromkeys([*method.parameters, *(value.name for value in method.attributes if value.constant)]))
    unmatched = go.rename(messages.RenamingRequest(names, list(eager))).unmatched
    names = [name for name in names if name not in unmatched]
    renamed = go.rename(messages.RenamingRequest(names, list(eager))).renamed
    theirs = {name: eager[other] for name, other in zip(names, renamed, strict=False)}

    old = comparison.with_tensors(comparison.of_data([]), live=theirs, inputs={})
    new = comparison.with_tensors(comparison.of_program(program, method), live=session.live_weights(name), inputs={})
    # Equal values in another dtype are no cause.
    moved = [change for change in comparison.compare(old, new).report.keys if change.values]
    return _first("From the eager module's weights to the program's", sentences.of_tensors(moved), _WEIGHT_LINES)


def _first(heading: str, changes: Iterable[str], count: int) -> list[str]:
    lines = [f"{heading}: {change}" for change in changes]
    if len(lines) > count:
        lines[count - 1] += f" (and {len(lines) - count} more)"
    return lines[:count]
