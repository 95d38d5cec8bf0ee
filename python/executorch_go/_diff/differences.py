"""What `diff` returns."""

from typing import Any

import msgspec

from executorch_go._native import go
from executorch_go._native.messages import Findings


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
        found = {part: self[part] for part in Findings.__struct_fields__}
        return go.findings_text(msgspec.convert(found, Findings)) if self else "no differences"

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """IPython would show the plain dict."""
        printer.text(repr(self))
