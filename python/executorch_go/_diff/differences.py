"""What `diff` returns."""

from typing import Any

import msgspec

from executorch_go._native import go
from executorch_go._native.messages import Findings

_NONE = "no differences"


class Differences(dict[str, Any]):
    """What `diff` found, as a dict of the plain data that `executorch-go diff --json` prints.

    It is false if nothing differs, and prints as a summary that fits a screen. It has these keys:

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

    def details(self) -> str:
        """Lists every difference, as `executorch-go diff --all` does.

        Returns:
            A line for each, under headings.
        """
        return go.findings_text(self._findings()) if self else _NONE

    def _findings(self) -> Findings:
        return msgspec.convert({part: self[part] for part in Findings.__struct_fields__}, Findings)

    def __repr__(self) -> str:
        return go.findings_summary(self._findings()) if self else _NONE

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """IPython would show the plain dict."""
        printer.text(repr(self))
