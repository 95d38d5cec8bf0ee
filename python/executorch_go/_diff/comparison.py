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


@dataclasses.dataclass(frozen=True)
class Subject:
    """One side of a comparison."""

    message: messages.Subject
    # All that Go reads through the message.
    needs: object


def of_data(data: Sequence[Source], *, facts: Sequence[Fact] = (), is_golden: bool = False) -> Subject:
    handle = datamap.open_map(data)
    return Subject(messages.Subject(handle.number, facts=tuple(facts), is_golden=is_golden), handle)


def of_program(program: Program, method: Method | None = None, *, facts: Sequence[Fact] = ()) -> Subject:
    """With a method, it has only that and the keys that it reads."""
    number = method.number if method else None
    message = messages.Subject(program.data_map().number, program.handle.number, number, facts=tuple(facts))
    return Subject(message, program)


def with_tensors(subject: Subject, *, live: Mapping[str, object], inputs: Mapping[str, object]) -> Subject:
    """The live tensors stand in for the stored ones of their names."""
    weights, given = ([store.describe(*item) for item in tensors.items()] for tensors in (live, inputs))
    message = msgspec.structs.replace(
        subject.message, live=tuple(item for item, _ in weights), inputs=tuple(item for item, _ in given)
    )
    return Subject(message, (subject.needs, weights, given))


@dataclasses.dataclass(frozen=True)
class Comparison:
    report: Report
    handle: Handle


def compare(old: Subject, new: Subject, *, shows_progress: bool = False) -> Comparison:
    job, handle = Handle(old, new), Handle(old, new)
    total = go.new_diff(job, handle, old.message, new.message)
    with store.progress_bar(total, shown=shows_progress, fleeting=True) as advance:
        return Comparison(msgspec.json.decode(jobs.finish(job, advance), type=Report), handle)
