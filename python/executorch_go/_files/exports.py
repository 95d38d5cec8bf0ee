"""The folders that `export` makes, and the checkpoints that they take their frozen weights from."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from executorch_go._caller import stacklevel_of_user
from executorch_go._errors import Code, Error
from executorch_go._files import hub
from executorch_go._files.source import expanded, wire_path
from executorch_go._native import go, messages


@dataclasses.dataclass(frozen=True)
class UsedBase:
    data: list[object]
    # They name this base, as adapters then must.
    settings: messages.ExportSettings
    # Of all its weights, if that is known.
    checksum: str
    # Whether the data has any key of the base.
    has_keys: bool


@dataclasses.dataclass(frozen=True)
class ExportFolder:
    path: str
    settings: messages.ExportSettings
    # The file that `quantize` made of it, if any.
    packed_base: str | None

    @property
    def program(self) -> str:
        return os.path.join(self.path, go.tables().export_files.program)

    @property
    def own_data(self) -> list[str]:
        names = go.tables().export_files
        return [os.path.join(self.path, name) for name in (names.adapter, names.constants)]

    def data_over(self, given: Sequence[object]) -> list[object]:
        """All data of the program. What is given stands in for the base."""
        return [*self.own_data, *self.base_or(given).data]

    def checkpoint_or(self, given: Sequence[object]) -> list[object]:
        """The base as it was before any packing, or what is given."""
        return self.base_or(given, unpacked=True).data

    def base_or(self, given: Sequence[object], *, unpacked: bool = False) -> UsedBase:
        """The base that the record names must be unchanged. One that is given may be any. Either is compared once."""
        base = self.settings.base
        if given:
            data, now = list(given), self._compare(given)
        elif found := go.find_base(wire_path(self.path), unpacked):
            data, now = [os.fsdecode(found.path or b"")], found
        else:
            data = [self._fetch_base()]
            now = self._compare(data)
        if now.changes:
            difference = f"differs from the one that {self.path!r} was exported with, in {now.changes}"
            if not given:
                raise Error(
                    f"the base {data[0]!r} now {difference}. Export it again. To run the old graph on it on purpose, "
                    f"name it, as in executorch_go.load({self.path!r}, {data[0]!r})",
                    Code.INVALID_EXTERNAL_DATA,
                )
            warnings.warn(
                f"the base {difference}. The program still has the configuration of {base.name!r}",
                stacklevel=stacklevel_of_user(),
            )
            base = replace(base, hub_name="", revision="")
        path = os.path.realpath(os.fsdecode(now.folder)) if now.folder else base.path
        base = replace(base, path=path, name=base.hub_name or path)
        return UsedBase(data, replace(self.settings, base=base), now.checksum, now.has_keys)

    def _compare(self, data: Sequence[object]) -> messages.BaseComparison:
        paths = [wire_path(item) for item in data if isinstance(item, str | os.PathLike)]
        return go.compare_base(wire_path(self.path), paths)

    def _fetch_base(self) -> str:
        base = self.settings.base
        cause = ""
        if base.hub_name:
            try:
                return hub.fetch_checkpoint(base.hub_name, base.revision)
            except Error as failure:
                cause = f", and {failure}"
        record = os.path.join(self.path, go.tables().export_files.record)
        raise Error(
            f"the export {self.path!r} keeps its frozen weights in a checkpoint that is no longer at {base.path!r}"
            f"{cause}. Give its folder as the data, as in executorch_go.load({self.path!r}, 'path/to/checkpoint'), "
            f"or set base.path in {record!r}",
            Code.ACCESS_FAILED,
        )


def export_at(item: object) -> ExportFolder | None:
    """None for anything but the path of an export's folder."""
    if not isinstance(item, str | os.PathLike):
        return None
    found = go.read_export(wire_path(item))
    if found is None:
        return None
    return ExportFolder(expanded(item), found.settings, os.fsdecode(found.packed_base) if found.packed_base else None)


def peft_fields(lora: messages.ExportLoRA) -> dict[str, Any]:
    """Those of PEFT's `LoraConfig`, without the empty ones that only experts need."""
    fields = msgspec.json.decode(msgspec.json.encode(lora))
    optional = ("target_parameters", "rank_pattern", "alpha_pattern")
    return {name: value for name, value in fields.items() if value or name not in optional}
