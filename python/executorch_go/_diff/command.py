"""`diff`, and what it makes of a path. It imports torch only to run programs."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import Any

import msgspec

from executorch_go._diff import comparison
from executorch_go._diff.differences import Differences
from executorch_go._diff.folders import files_of
from executorch_go._errors import BadTypeError, Error
from executorch_go._files.loaders import DataPaths, items_of, sources_of
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource, Source, StrPath, expanded, wire_path
from executorch_go._native import go
from executorch_go._native.messages import Fact, Findings


@dataclasses.dataclass(frozen=True)
class _Side:
    name: str
    program: Program | None
    data: list[Source]
    settings: Sequence[Fact]


def diff(
    old: StrPath,
    new: StrPath,
    *,
    data: DataPaths = None,
    old_data: DataPaths = None,
    new_data: DataPaths = None,
    inputs: Any = None,
    method: str = "forward",
    progress: bool = False,
) -> Differences:
    """Finds what differs between two programs, two exports or two sets of weights.

    The weights are read a chunk at a time, so comparing them needs little memory.

    Args:
        old: A `.pte` file, an export's folder, a `.ptd` or `.safetensors` file, a checkpoint's folder or a PEFT folder.
            A folder with one `.pte` stands for that and the `.ptd` files beside it.
        new: What to compare it with, in any of those forms. A program is compared only with a program.
        data: Data files for both programs. Each replaces any file of a folder that has some of its keys, so a trained
            `.ptd` replaces an export's adapter. Any other takes the place of an export's base.
        old_data: Further data files for the old program.
        new_data: Further data files for the new program.
        inputs: If given, both programs are run on these, to find the first step whose results differ. Give a sequence,
            a dict by the inputs' names, or the path of a data file whose keys are those names or `input.0`, `input.1`
            and so on.
        method: The method to run.
        progress: Whether to show a progress bar once a comparison takes long.

    Returns:
        The differences. They are false if there are none.

    Raises:
        Error: If a file cannot be read, only one side is a program, or a program cannot run on the inputs.
        TypeError: If inputs or data files are given for something that is not a program.

    Warns:
        UserWarning: If a program needs keys that none of its data files has, so that their values are not compared.
    """
    shared = items_of(data)
    opened: dict[str, Source] = {}
    before = _open(old, [*shared, *items_of(old_data)], opened)
    after = _open(new, [*shared, *items_of(new_data)], opened)
    if (before.program is None) != (after.program is None):
        program, other = (before, after) if before.program else (after, before)
        raise Error(f"{program.name!r} is a program, and {other.name!r} is only data; give two of a kind")
    if inputs is not None and before.program is None:
        raise BadTypeError(f"inputs need programs to run, and {before.name!r} is only data")

    with_settings = bool(before.settings and after.settings)
    subjects = [
        comparison.subject(side.program or side.data, facts=side.settings if with_settings else ())
        for side in (before, after)
    ]
    compared = comparison.compare(*subjects, shows_progress=progress)
    run = None
    if inputs is not None and before.program and after.program:
        from executorch_go._diff import running

        run = running.run_both(before.program, after.program, compared.handle, method, inputs)
    _warn_of_absent_keys(before, after)
    report = compared.report
    findings = Findings(report.settings, report.methods, report.keys, run)
    return Differences(old=before.name, new=after.name, **msgspec.to_builtins(findings))


def _open(path: StrPath, data: list[object], opened: dict[str, Source]) -> _Side:
    """A file that both sides have is opened once, which saves reading it."""

    def once(items: object) -> list[Source]:
        sources = sources_of(items)
        return [opened.setdefault(each.path, each) if isinstance(each, FileSource) else each for each in sources]

    name, settings = os.fsdecode(expanded(path)), go.settings_at(wire_path(path))
    main, data_items = files_of(name, data)
    sources = once(main)
    extension = sources[0].identify().extension
    if extension in ("pte", "bpte"):
        program = Program(sources[0], once(data_items), bundled=extension == "bpte")
        return _Side(name, program, program.data, settings)
    if data:
        raise BadTypeError(f"{name!r} is no program, so it takes no data")
    return _Side(name, None, sources, settings)


def _warn_of_absent_keys(*sides: _Side) -> None:
    for side in sides:
        methods = side.program.user_methods() if side.program else []
        needed = {value.name for method in methods for value in method.external}
        needed |= {blob.key for method in methods for blob in method.blobs}
        absent = sorted(needed - side.program.entries().keys()) if side.program else []
        if absent:
            warnings.warn(
                f"the values of {len(absent)} of the keys that {side.name!r} needs were not compared, since no data "
                f"file was given for them, such as {absent[0]!r}",
                stacklevel=3,
            )
