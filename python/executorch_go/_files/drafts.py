"""Replaces several files of a folder at once."""

import os
from collections.abc import Sequence
from pathlib import Path

from executorch_go._errors import Error
from executorch_go._files.source import StrPath, expanded, wire_path
from executorch_go._native import go
from executorch_go._native.runtime import Handle


class Draft:
    """Files are written to `path`, a hidden folder, which a `with` block removes at its end."""

    def __init__(self, folder: StrPath) -> None:
        """Fails if the folder cannot be written. It need not exist."""
        self.handle = Handle()
        self.path = Path(os.fsdecode(go.new_draft(self.handle, wire_path(folder))))
        self._folder = expanded(folder)

    def publish(self, *, last: str = "", remove: Sequence[str] = ()) -> None:
        """`last` is a file that every reader needs. The folder lacks it while old files lie beside new ones."""
        go.publish_draft(self.handle, last, list(remove))

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        self.handle.release()
        if isinstance(failure, Error):
            # The user knows only the folder.
            failure.args = (str(failure).replace(str(self.path), os.path.normpath(self._folder)),)


def finish_interrupted(folder: StrPath) -> None:
    """Puts back the old files if `publish` was killed. Call it before reading the folder."""
    go.recover_folder(wire_path(folder))
