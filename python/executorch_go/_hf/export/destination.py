"""Where an export goes. Its files are written aside, and moved there when all are ready."""

import os

from executorch_go._files import drafts
from executorch_go._files.source import StrPath, expanded
from executorch_go._native import go, messages


class Destination:
    def __init__(self, folder: StrPath, *, force: bool) -> None:
        """Fails now, and not after a download, if the folder cannot be written."""
        self.path = os.path.realpath(expanded(folder))
        self._force = force
        with self.draft():
            self._require_replaceable()

    def draft(self) -> drafts.Draft:
        return drafts.Draft(self.path)

    def publish(self, draft: drafts.Draft, settings: messages.ExportSettings, keys: list[str]) -> None:
        """`keys` are those that the program takes from the base."""
        self._require_replaceable()
        go.publish_export(draft.handle, messages.PublishRequest(os.fsencode(self.path), settings, keys))

    def _require_replaceable(self) -> None:
        if not self._force:
            go.require_replaceable(os.fsencode(self.path))
