"""Matches the names of weights between exports, which differ by the attribute of the wrapper around the model."""

import dataclasses
import re
from collections.abc import Collection

from executorch_go._errors import Error
from executorch_go._text import quoted

_ADAPTER_NAME = re.compile(r"(\blora_[AB])\.[^.]+(\.weight)$")


def without_adapter_name(name: str) -> str:
    """PEFT's files leave out the adapter's name, usually "default", that its modules have in memory."""
    return _ADAPTER_NAME.sub(r"\1\2", name)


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
