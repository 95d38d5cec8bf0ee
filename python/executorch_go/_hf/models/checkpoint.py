"""Finds the checkpoint that a user names."""

import dataclasses
import os
from pathlib import Path

from executorch_go._errors import Code, Error
from executorch_go._files import hub
from executorch_go._files.loaders import sources_of
from executorch_go._files.source import Source, StrPath, expanded
from executorch_go._native import messages


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    # What the user called it.
    name: str
    folder: str
    is_from_hub: bool

    @staticmethod
    def find(model: StrPath, revision: str | None = None) -> "Checkpoint":
        """Of one on the hub, this fetches only the configuration."""
        name = expanded(model)
        if os.path.isdir(name):
            return Checkpoint(name, name, is_from_hub=False)
        could_be_on_hub = isinstance(model, str) and name.count("/") < 2 and not name.startswith((".", "/"))
        if os.path.exists(name) or not could_be_on_hub:
            raise Error(f"{name!r} is neither a checkpoint's folder nor a name on the hub", Code.ACCESS_FAILED)
        try:
            return Checkpoint(name, hub.fetch(name, hub.CONFIG_FILES, revision), is_from_hub=True)
        except Error as failure:
            raise Error(f"there is no folder {name!r}, and {failure}", failure.code) from failure.__cause__

    def describe(self) -> messages.ExportBase:
        config, generation_config = (self._text(name) for name in hub.CONFIG_FILES)
        if not config:
            raise Error(f"{self.name!r} has no config.json, so it is no checkpoint of a model", Code.ACCESS_FAILED)
        return messages.ExportBase(
            hub_name=self.name if self.is_from_hub else "",
            revision=Path(self.folder).name if self.is_from_hub else "",
            path=os.path.realpath(self.folder),
            config=config,
            generation_config=generation_config,
        )

    def open_weights(self) -> list[Source]:
        if self.is_from_hub:
            hub.fetch_checkpoint(self.name, Path(self.folder).name)
            if not any(Path(self.folder).glob("*.safetensors")):
                raise Error(
                    "its safetensors cannot be fetched: you are offline, or it has only pickled weights, which cannot "
                    "be mapped. Load those in transformers, and save_pretrained writes them as safetensors",
                    Code.NOT_SUPPORTED,
                )
        return sources_of(self.folder)

    def _text(self, name: str) -> str:
        path = Path(self.folder, name)
        try:
            return path.read_text(encoding="utf-8-sig") if path.is_file() else ""
        except (OSError, UnicodeError) as failure:
            raise Error(f"cannot read {str(path)!r}: {failure}", Code.ACCESS_FAILED) from None
