"""The folders that `export` makes, and the checkpoints that they take their frozen weights from."""

import dataclasses
import os
import warnings
from collections.abc import Sequence

import msgspec

from executorch_go._caller import stacklevel_of_user
from executorch_go._errors import Code, Error
from executorch_go._files import hub
from executorch_go._files.source import StrPath, expanded, wire_path
from executorch_go._native import go, messages
from executorch_go._text import quoted


@dataclasses.dataclass(frozen=True)
class UsedBase:
    data: list[object]
    # They name this base, as adapters then must.
    settings: messages.ExportSettings
    # Of all its weights, if that is known.
    checksum: str


@dataclasses.dataclass(frozen=True)
class ExportFolder:
    path: str
    settings: messages.ExportSettings
    # None if the base is in none of the places that the record gives.
    local_base: str | None
    # The file that `quantize` made of it, if any.
    packed_base: str | None

    @property
    def program(self) -> str:
        return os.path.join(self.path, go.tables().export_files.program)

    @property
    def own_data(self) -> list[str]:
        names = go.tables().export_files
        return [os.path.join(self.path, name) for name in (names.adapter, names.constants)]

    def compare(self, data: Sequence[object]) -> messages.BaseComparison:
        paths = [wire_path(item) for item in data if isinstance(item, str | os.PathLike)]
        return go.compare_base(messages.CompareRequest(wire_path(self.path), paths))

    def data_over(self, given: Sequence[object]) -> list[object]:
        """All data of the program. What is given stands in for the base."""
        return [*self.own_data, *self.base_or(given).data]

    def base_or(self, given: Sequence[object]) -> UsedBase:
        """The base that the record names must be unchanged. One that is given may be any."""
        data = given or [self._find_packed_base() if self.packed_base else self._find_base()]
        return self._checked(data, is_given=bool(given))

    def checkpoint_or(self, given: Sequence[object]) -> list[object]:
        """The same for the base as it was before any packing."""
        return self._checked(given or [self._find_base()], is_given=bool(given)).data

    def _checked(self, data: Sequence[object], *, is_given: bool) -> UsedBase:
        base = self.settings.base
        now = self.compare(data)
        changes = [f"{len(now.keys)} weights, such as {now.keys[0]!r}"] if now.keys else []
        changes += [f"{quoted(now.fields)} in config.json"] if now.fields else []
        if changes:
            difference = f"differs from the one that {self.path!r} was exported with, in {' and '.join(changes)}"
            if not is_given:
                raise Error(
                    f"the base {data[0]!r} now {difference}. Export it again. To run the old graph on it on purpose, "
                    f"name it, as in executorch_go.load({self.path!r}, {data[0]!r})",
                    Code.INVALID_EXTERNAL_DATA,
                )
            warnings.warn(
                f"the base {difference}. The program still has the configuration of {base.name!r}",
                stacklevel=stacklevel_of_user(),
            )
            base = msgspec.structs.replace(base, hub_name="", revision="")
        if now.folder:
            base = msgspec.structs.replace(base, path=os.path.realpath(os.fsdecode(now.folder)))
        base = msgspec.structs.replace(base, name=base.hub_name or base.path)
        return UsedBase(list(data), msgspec.structs.replace(self.settings, base=base), now.checksum)

    def record_naming(self, packed_base: StrPath) -> messages.TextFile:
        folder, path = (os.fsencode(os.path.realpath(each)) for each in (self.path, packed_base))
        text = go.record_with_packed_base(messages.PackedBaseRequest(folder, path))
        return messages.TextFile(os.fsencode(self._record), text)

    @property
    def _record(self) -> str:
        return os.path.join(self.path, go.tables().export_files.record)

    def _find_packed_base(self) -> str:
        if self.packed_base is None or not os.path.exists(self.packed_base):
            raise Error(
                f"the export {self.path!r} was quantized, and its packed base is no longer at {self.packed_base!r}. "
                f"Quantize it again, or remove packed_base from {self._record!r} to use the checkpoint",
                Code.ACCESS_FAILED,
            )
        return self.packed_base

    def _find_base(self) -> str:
        """The checkpoint's folder. One from the hub is fetched again if it must be."""
        if self.local_base is not None:
            return self.local_base
        base = self.settings.base
        cause = ""
        if base.hub_name:
            try:
                return hub.fetch_checkpoint(base.hub_name, base.revision)
            except Error as failure:
                cause = f", and {failure}"
        raise Error(
            f"the export {self.path!r} keeps its frozen weights in a checkpoint that is no longer at {base.path!r}"
            f"{cause}. Give its folder as the data, as in executorch_go.load({self.path!r}, 'path/to/checkpoint'), "
            f"or set base.path in {self._record!r}",
            Code.ACCESS_FAILED,
        )


def export_at(item: object) -> ExportFolder | None:
    """None for anything but the path of an export's folder."""
    if not isinstance(item, str | os.PathLike):
        return None
    found = go.read_export(wire_path(item))
    if found is None:
        return None
    base, packed_base = (None if path is None else os.fsdecode(path) for path in (found.base, found.packed_base))
    return ExportFolder(expanded(item), found.settings, base, packed_base)
