"""The folder that goes to the device."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from executorch_go._errors import Error
from executorch_go._files.datamap import Entry, read_entries
from executorch_go._files.exports import export_at
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource, StrPath, expanded
from executorch_go._text import quoted

if TYPE_CHECKING:
    from torch import Tensor

    from executorch_go._hf.ship.design import Design

PROGRAM, BASE = "model.pte", "base.ptd"
DESIGN_METHOD = "get_executorch_go_design"
# Under such keys, an adapter's file says what it was trained with.
_RECORD_KEY = re.compile(r"__\w+__")


class DeviceFolder:
    def __init__(self, path: StrPath, adapter: StrPath) -> None:
        """An adapter's files are named after its source, so that several can lie side by side."""
        self.path = Path(expanded(path))
        self.program = self.path / PROGRAM
        self.base = self.path / BASE
        source = Path(os.path.abspath(expanded(adapter)))
        name = source.name if source.is_dir() else source.stem
        self.adapter = self.path / f"{name}.ptd"
        self.single_file = self.path / f"{name}.single.pte"
        if export_at(self.path):
            raise Error(f"{str(self.path)!r} is the folder of an export; ship to another")
        if self.adapter.name.lower() == BASE:
            raise Error(f"the adapter's file would be {str(self.base)!r}, which is the base's; rename {source.name!r}")

    def design(self) -> "Design | None":
        """That of the program which is there, if `ship` wrote it."""
        from executorch_go._hf.ship.design import Design

        try:
            text = Program(FileSource(self.program)).constant(DESIGN_METHOD)
            return msgspec.json.decode(str(text), type=Design)
        except (Error, msgspec.DecodeError):
            return None

    def is_for_training(self) -> bool:
        """Whether it is a checkpoint or a PEFT folder."""
        return any((self.path / name).exists() for name in ("config.json", "adapter_config.json"))

    def has(self, design: "Design") -> bool:
        return self.design() == design and self.base.exists()

    def has_another_model(self, design: "Design") -> bool:
        present = self.design()
        if present is None:
            return self.program.exists() or self.base.exists()
        return present.origin != design.origin

    def require_replaceable_by(self, design: "Design", *, force: bool) -> None:
        present = self.design()
        taken = [path for path in (self.program, self.base) if path.exists()]
        if taken and not force and not (present and present.has_options_of(design)):
            raise Error(
                f"{str(taken[0])!r} exists, and is not of this export with these options; ship to another folder, or "
                "pass --force (force=True) to replace it"
            )

    def require_no_other_adapters(self, replaced: str) -> None:
        """The runner would take them, and compute with them what nobody trained."""
        files = [path for path in sorted(self.path.glob("*.ptd")) if path not in (self.adapter, self.base)]
        adapters = [path for path in files if any(".lora_" in key for key in _weights_in(path))]
        adapters += [path for path in sorted(self.path.glob("*.single.pte")) if path != self.single_file]
        if adapters:
            raise Error(
                f"{str(self.path)!r} has {quoted([path.name for path in adapters])} for the {replaced} that would be "
                "replaced; move them away, or ship to another folder"
            )

    def require_room_for(self, adapter: Mapping[str, "Tensor"], *, force: bool) -> None:
        """Two adapters may well have one name, such as checkpoint-500."""
        if self.adapter.exists() and not force and not self._holds(adapter):
            raise Error(
                f"{str(self.adapter)!r} exists, and holds other weights; rename the adapter to keep both, or pass "
                "--force (force=True) to replace it"
            )

    def _holds(self, adapter: Mapping[str, "Tensor"]) -> bool:
        held = _weights_in(self.adapter)
        return held.keys() == adapter.keys() and all(
            entry.layout is not None and entry.tensor().equal(adapter[key]) for key, entry in held.items()
        )


def _weights_in(path: Path) -> dict[str, Entry]:
    """Empty if it is no data file."""
    try:
        entries = read_entries([path])
    except Error:
        return {}
    return {key: entry for key, entry in entries.items() if not _RECORD_KEY.fullmatch(key)}
