"""Where an export goes. Its files are written aside, and moved there when all are ready."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from executorch_go._errors import Code, Error
from executorch_go._files.source import StrPath, expanded
from executorch_go._native import go, messages
from executorch_go._native.runtime import Handle


class Destination:
    def __init__(self, folder: StrPath, *, force: bool) -> None:
        """Fails now, and not after minutes of tracing, if the folder cannot be written."""
        self.path = os.path.realpath(expanded(folder))
        self._force = force
        with self.draft():
            self._require_replaceable()

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder on the same file system."""
        nearest = next(path for path in (Path(self.path), *Path(self.path).parents) if os.path.exists(path))
        try:
            with tempfile.TemporaryDirectory(prefix=".executorch_go-", dir=nearest) as private:
                # Unlike the folder around it, this one gets the user's usual permissions.
                draft = Path(private, "draft")
                draft.mkdir()
                yield draft
        except OSError as failure:
            raise Error(f"cannot write the export {self.path!r}: {failure.strerror}", Code.ACCESS_FAILED) from None

    def publish(self, draft: Path, settings: messages.ExportSettings, base: Handle, keys: list[str]) -> None:
        self._require_replaceable()
        Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        go.publish_export(base, messages.PublishRequest(os.fsencode(draft), os.fsencode(self.path), settings, keys))

    def _require_replaceable(self) -> None:
        if not self._force:
            go.require_replaceable(os.fsencode(self.path))
