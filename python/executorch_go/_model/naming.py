"""Matches the names of weights between exports, which differ by the attribute of the wrapper around the model."""

import dataclasses
import itertools
import re
from collections.abc import Collection

from executorch_go._errors import Error
from executorch_go._model.lora_names import is_adapter_weight, root_of
from executorch_go._text import quoted


@dataclasses.dataclass(frozen=True)
class Renaming:
    old_prefix: str
    new_prefix: str

    def __call__(self, name: str) -> str:
        return self.new_prefix + name.removeprefix(self.old_prefix) if name.startswith(self.old_prefix) else name


def find_renaming(names: Collection[str], targets: Collection[str]) -> Renaming | None:
    """The change of prefix that turns every name into a target, and drops the least. Two such are an error."""
    if all(name in targets for name in names):
        return Renaming("", "")
    first = next(iter(names))
    for start in [0, *(dot.end() for dot in re.finditer(r"\.", first))]:
        old, rest = first[:start], first[start:]
        if not all(name.startswith(old) for name in names):
            break
        candidates = [Renaming(old, t.removesuffix(rest)) for t in targets if t == rest or t.endswith(f".{rest}")]
        fitting = [renaming for renaming in candidates if all(renaming(name) in targets for name in names)]
        if len(fitting) > 1:
            raise Error(f"{first!r} is ambiguous: it could be {quoted(renaming(first) for renaming in fitting)}")
        if fitting:
            return fitting[0]
    return None


def moves_weights(renaming: Renaming, names: Collection[str], known: Collection[str]) -> bool:
    """Whether a renaming changes more than the wrapper, as from an encoder to a decoder or from one layer to the next.

    `known` has all the names of the program that the weights go to.
    """
    if renaming.old_prefix == renaming.new_prefix:
        return False
    old = min(names)
    new = renaming(old)
    old_path, new_path = old.removeprefix(root_of(old)), new.removeprefix(root_of(new))
    if root_of(old) and root_of(new):
        # Both say where the base model begins.
        return old_path != new_path

    dropped, added = _differing_parts(old_path, new_path)
    if root_of(old) and dropped not in ([], ["model"]):
        return True
    if root_of(new) and added not in ([], ["model"]):
        return True
    # Where the program names none of its base, nothing below can tell two wrappers from a wrapper and a module.
    if min(len(dropped), len(added)) > 1 and (dropped[0] == added[0] or all(map(is_adapter_weight, known))):
        return True
    # A wrapper may be an nn.Sequential, but otherwise a number is the index of a layer.
    numbered = [part for part in [*dropped, *added] if part.isdigit()]
    if numbered and len(dropped) + len(added) > 1:
        return True
    # If the program has a module that fits the old name better, what was dropped is no wrapper.
    kept = old_path.split(".")[len(dropped) :]
    return bool(dropped) and _has_module(known, [dropped[-1], *kept], besides=new)


def _differing_parts(old: str, new: str) -> tuple[list[str], list[str]]:
    """What is left of two dotted names without the end that they share."""
    dropped, added = old.split("."), new.split(".")
    while dropped and added and dropped[-1] == added[-1]:
        dropped.pop()
        added.pop()
    return dropped, added


def _has_module(known: Collection[str], weight_path: list[str], *, besides: str) -> bool:
    module = itertools.takewhile(lambda part: not is_adapter_weight(part), weight_path[:-1])
    wanted = f".{'.'.join(module)}."
    return wanted not in f".{besides}" and any(wanted in f".{name}" for name in known)


def unmatched(names: Collection[str], targets: Collection[str]) -> list[str]:
    """The names to blame when there is no renaming: those that the most promising one leaves over."""
    # Any name may be the odd one out, so a few are tried.
    renamings = {Renaming("", "")}
    for name in list(names)[:: max(len(names) // 3, 1)]:
        for start in [0, *(dot.end() for dot in re.finditer(r"\.", name))]:
            rest = name[start:]
            if matches := [t for t in targets if t == rest or t.endswith(f".{rest}")]:
                renamings.add(Renaming(name[:start], matches[0].removesuffix(rest)))
                break
    return min(([name for name in names if renaming(name) not in targets] for renaming in renamings), key=len) or list(
        names
    )
