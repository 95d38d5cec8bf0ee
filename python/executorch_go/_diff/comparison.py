"""Has Go compare two subjects."""

import dataclasses
from collections.abc import Mapping, Sequence

import msgspec

from executorch_go._files import datamap, store
from executorch_go._files.program import Program
from executorch_go._files.source import Source
from executorch_go._native import go, jobs, messages
from executorch_go._native.messages import Fact, Method, Report
from executorch_go._native.runtime import Handle


def subject(
    of: Program | Sequence[Source],
    method: Method | None = None,
    *,
    facts: Sequence[Fact] = (),
    live: Mapping[str, object] | None = None,
    inputs: Mapping[str, object] | None = None,
) -> Handle:
    """One side of a comparison. With a method, it has only that and the keys that it reads.

    The live tensors stand in for the stored ones of their names.
    """
    program, data = (of.handle.number, of.data_map()) if isinstance(of, Program) else (None, datamap.open_map(of))
    weights, given = ([store.describe(*item) for item in (tensors or {}).items()] for tensors in (live, inputs))
    handle = Handle(of, data, weights, given)
    number = method.number if method else None
    message = messages.Subject(program, number, [item for item, _ in weights], [item for item, _ in given], list(facts))
    go.open_subject(handle, data, message)
    return handle


@dataclasses.dataclass(frozen=True)
class Comparison:
    report: Report
    handle: Handle


def compare(old: Handle, new: Handle, *, shows_progress: bool = False) -> Comparison:
    job, handle = Handle(old, new), Handle(old, new)
    total = go.new_diff(job, handle, old, new)
    with store.progress_bar(total, shown=shows_progress, fleeting=True) as advance:
        return Comparison(msgspec.json.decode(jobs.finish(job, advance), type=Report), handle)
