"""The folder that goes to the device."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from executorch_go._errors import Code, Error
from executorch_go._files import store
from executorch_go._files.datamap import read_entries
from executorch_go._files.exports import export_at
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource, StrPath, expanded
from executorch_go._native import go

if TYPE_CHECKING:
    from torch import Tensor

    from executorch_go._ship.design import Design

DESIGN_METHOD = "get_executorch_go_design"


class DeviceFolder:
    def __init__(self, path: StrPath, adapter: StrPath) -> None:
        """An adapter's file is named after its source, so that several can lie side by side."""
        self.path = Path(expanded(path))
        self.program = self.path / "model.pte"
        self.base = self.path / "base.ptd"
        source = Path(os.path.abspath(expanded(adapter)))
        self.adapter = self.path / f"{source.name if source.is_dir() else source.stem}.ptd"
        if export_at(self.path):
            raise Error(f"{str(self.path)!r} is the folder of an export; ship to another")
        if self.adapter.name.lower() == self.base.name:
            raise Error(f"the adapter's file would be {str(self.base)!r}, which is the base's; rename {source.name!r}")

    def design(self) -> "Design | None":
        """That of the program which is there, if `ship` wrote it."""
        from executorch_go._ship.design import Design

        try:
            text = Program(FileSource(self.program)).constant(DESIGN_METHOD)
            return msgspec.json.decode(str(text), type=Design)
        except (Error, msgspec.DecodeError):
            return None

    def has(self, design: "Design") -> bool:
        return self.design() == design and self.base.exists()

    def require_replaceable(self, *, force: bool) -> None:
        taken = [path for path in (self.program, self.base) if path.exists()]
        if taken and not force:
            raise Error(
                f"{str(taken[0])!r} exists, and is not of this export with these options; ship to another folder, or "
                "pass --force (force=True) to replace it. The adapters there may not fit the new program"
            )

    def require_room_for(self, adapter: Mapping[str, "Tensor"], *, force: bool) -> None:
        """Two adapters may well have one name, such as checkpoint-500."""
        if self.adapter.exists() and not force and not self._holds(adapter):
            raise Error(
                f"{str(self.adapter)!r} exists, and holds other weights; rename the adapter to keep both, or pass "
                "--force (force=True) to replace it"
            )

    def _holds(self, adapter: Mapping[str, "Tensor"]) -> bool:
        try:
            held = read_entries([self.adapter])
        except Error:
            return False
        held.pop(go.tables().alpha_key, None)
        return held.keys() == adapter.keys() and all(
            entry.layout is not None and entry.tensor().equal(adapter[key]) for key, entry in held.items()
        )

    def write(self, program: bytes, base: bytes) -> None:
        """The program comes last, so that none lies beside a base that is not its own."""
        try:
            self.program.unlink(missing_ok=True)
        except OSError as failure:
            raise Error(f"cannot replace {str(self.program)!r}: {failure.strerror}", Code.ACCESS_FAILED) from None
        store.write_bytes(base, self.base)
        store.write_bytes(program, self.program)
