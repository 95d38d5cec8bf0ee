"""Puts each difference into one line."""

from collections.abc import Iterator, Sequence

from executorch_go._native.messages import (
    FactChange,
    MethodChange,
    Movement,
    NumberChange,
    OperatorCount,
    Place,
    StepChange,
    TensorChange,
)
from executorch_go._text import counted, percent, printable

_ROLES = {"lora_scale": "LoRA's scale (alpha / rank)", "norm_epsilon": "a norm's epsilon", "": "a number"}
_STEP_CHANGES = {
    "added": "a step was added",
    "dropped": "a step was dropped",
    "reshaped": "a tensor has another dtype or shape",
    "rewired": "a step reads other values",
}


def of_place(place: Place) -> str:
    near = f", near {place.nearest_weight!r}" if place.nearest_weight else ""
    return f"instruction {place.instruction} ({printable(place.operator)}){near}"


def of_fact(change: FactChange) -> str:
    if change.old and change.new:
        return printable(f"{change.what} went from {change.old} to {change.new}")
    if change.new:
        return printable(f"{change.what} is new: {change.new}")
    return printable(f"{change.what} is no longer {change.old}")


def of_method(change: MethodChange) -> list[str]:
    """The likeliest causes come first. Other sizes among the numbers mostly follow from the signature."""
    if change.change != "changed":
        return [f"it was {change.change}"]
    known = [number for number in change.numbers if number.role]
    return [
        *map(_of_number, known),
        *map(of_fact, change.signature),
        *(of_steps(steps) for steps in change.steps if steps.change != "reshaped"),
        *map(_of_number, change.numbers[len(known) :]),
        *(of_steps(steps) for steps in change.steps if steps.change == "reshaped"),
    ]


def _of_number(change: NumberChange) -> str:
    role = "an argument" if change.new.startswith('"') else _ROLES[change.role]
    what = printable(f"{role} went from {change.old} to {change.new}")
    return f"{what} {_in_places(change.count, change.first)}"


def of_steps(change: StepChange) -> str:
    return f"{_STEP_CHANGES[change.change]} {_in_places(change.count, change.first)}"


def of_count(count: OperatorCount) -> str:
    return f"calls of {printable(count.operator)} went from {count.old} to {count.new}"


def _in_places(count: int, first: Place) -> str:
    return f"at {of_place(first)}" if count == 1 else f"in {count} places, first at {of_place(first)}"


def of_tensors(changes: Sequence[TensorChange]) -> Iterator[str]:
    """Two keys that were swapped share a line, and so do the old and the new name of one."""
    origins = {change.key: change.taken_from for change in changes if change.taken_from}
    dropped = {change.key for change in changes if change.change == "dropped"}
    told = {change.taken_from for change in changes if change.change == "added"} & dropped - {""}
    for change in changes:
        if change.key in told:
            continue
        if change.taken_from and origins.get(change.taken_from) == change.key:
            told.add(change.taken_from)
            yield f"{change.key!r} and {change.taken_from!r} were swapped"
        elif change.change == "added" and change.taken_from in dropped:
            yield f"{change.taken_from!r} was renamed to {change.key!r}"
        else:
            yield f"{_name_of(change)} {_what_happened(change)}"


def _name_of(change: TensorChange) -> str:
    if change.key or change.place is None:
        return repr(change.key)
    return f"the unnamed data of {of_place(change.place)}" + "," * bool(change.place.nearest_weight)


def _what_happened(change: TensorChange) -> str:
    if change.change != "changed":
        return f"was {change.change}: {change.old or change.new}"
    parts = [f"went from {change.old} to {change.new}"] if change.old != change.new else []
    if change.values:
        parts.append(_of_movement(change.values, is_numbers=not change.new.startswith("a blob")))
    if change.taken_from:
        parts.append(f"has the values that {change.taken_from!r} had")
    return ", and ".join(parts)


def _of_movement(moved: Movement, *, is_numbers: bool) -> str:
    if not moved.differing or (moved.sampled and not is_numbers):
        return "changed"
    if not is_numbers:
        return f"changed in {counted(moved.differing, 'byte')}"
    if moved.factor is not None:
        return f"was scaled by {'about ' * moved.sampled}{moved.factor:.6g}"
    if moved.sampled:
        return "changed" + (f" by about {percent(moved.relative_change)}" if moved.relative_change else "")
    extent = f"in {moved.differing} of {counted(moved.elements, 'element')}"
    if moved.relative_change is None:
        return f"changed {extent}, {'from all zeros' if moved.was_zero else 'to or from values that are not finite'}"
    return f"changed by {percent(moved.relative_change)}, {extent}"
