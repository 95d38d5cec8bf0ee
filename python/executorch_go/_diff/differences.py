"""What `diff` returns."""

from collections.abc import Iterator
from typing import Any

import msgspec

from executorch_go._diff import sentences
from executorch_go._native.messages import FactChange, MethodChange, Parting, TensorChange
from executorch_go._text import counted, percent, worst_of


class FirstStep(Parting, frozen=True):
    # None if the shapes differ, or the old result was all zeros.
    relative_change: float | None


class OutputChange(msgspec.Struct, frozen=True):
    name: str
    relative_change: float | None
    description: str


class Run(msgspec.Struct, frozen=True):
    method: str
    # False for programs with delegates, whose runtime shows none.
    steps_were_seen: bool
    first_step: FirstStep | None
    outputs: list[OutputChange]


class Findings(msgspec.Struct, frozen=True):
    old: str
    new: str
    settings: list[FactChange]
    methods: list[MethodChange]
    keys: list[TensorChange]
    run: Run | None


class Differences(dict[str, Any]):
    """What `diff` found, as a dict of the plain data that `executorch-go diff --json` prints.

    It is false if nothing differs, and prints as one line for each difference. It has these keys:

    - `old` and `new` are the paths that were compared.
    - `settings` lists the settings that differ, such as those of an export or of a `config.json`.
    - `methods` lists the methods that were added, dropped or changed.
    - `keys` lists the tensors and blobs that differ.
    - `run` is None unless inputs were given. It then has the `first_step` whose results differ, or None, and the
      `outputs` that differ.
    """

    def __bool__(self) -> bool:
        run = self["run"] or {}
        return any([self["settings"], self["methods"], self["keys"], run.get("first_step"), run.get("outputs")])

    def __repr__(self) -> str:
        sections = _sections(msgspec.convert(dict(self), Findings)) if self else ()
        return "\n".join("\n  ".join([title, *lines]) for title, lines in sections if lines) or "no differences"

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """IPython would show the plain dict."""
        printer.text(repr(self))


def _sections(found: Findings) -> Iterator[tuple[str, list[str]]]:
    if found.run:
        yield f"running {found.run.method!r}", _of_run(found.run)
    yield "settings", [sentences.of_fact(change) for change in found.settings]
    for method in found.methods:
        yield f"method {method.name!r}", [*sentences.of_method(method), *map(sentences.of_count, method.operators)]
    yield "keys", list(sentences.of_tensors(found.keys))


def _of_run(run: Run) -> list[str]:
    lines = []
    if step := run.first_step:
        amount = "" if step.relative_change is None else f", by about {percent(step.relative_change)}"
        lines.append(f"they part at {sentences.of_place(step)}{amount}")
        lines += [f"just before that, {sentences.of_steps(change)}" for change in step.after]
    elif not run.steps_were_seen:
        lines.append("ExecuTorch's runtime shows no steps of a program with delegates")
    if not run.outputs:
        return [*lines, "all results agree within the usual tolerances"]
    outputs = [f"{output.name!r}: {output.description}" for output in run.outputs]
    return [*lines, f"they differ in {counted(len(outputs), 'result')}, the most changed first:", *worst_of(outputs)]
