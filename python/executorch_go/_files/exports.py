"""The folders that `export` makes, and the checkpoints that they take their frozen weights from."""

import dataclasses
import os

from executorch_go._errors import Code, Error
from executorch_go._files import hub
from executorch_go._files.source import expanded, wire_path
from executorch_go._native import go, messages


@dataclasses.dataclass(frozen=True)
class ExportFolder:
    path: str
    settings: messages.ExportSettings
    # None if the base is in none of the places that the record gives.
    local_base: str | None

    @property
    def program(self) -> str:
        return os.path.join(self.path, go.tables().export_files.program)

    @property
    def own_data(self) -> list[str]:
        names = go.tables().export_files
        return [os.path.join(self.path, name) for name in (names.adapter, names.constants)]

    def find_base(self) -> str:
        """The checkpoint's folder. One from the hub is fetched again if it must be."""
        if self.local_base is not None:
            return self.local_base
        base = self.settings.base
        cause = ""
        if base.hub_name:
            try:
                return hub.fetch(base.hub_name, hub.CHECKPOINT_FILES, revision=base.revision)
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
    return ExportFolder(expanded(item), found.settings, None if found.base is None else os.fsdecode(found.base))
