"""Notes in a saved adapter which base it was trained on, as an export's `save_peft` does."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec
import peft

from executorch_go._errors import Code, Error
from executorch_go._files import datamap, store
from executorch_go._files.source import FileSource, StrPath, expanded
from executorch_go._native import go, messages

_METADATA = "executorch_go.base"


class SavePretrained:
    """Stands in for a model's own method."""

    def __init__(self, model: peft.PeftModel, base: messages.Base) -> None:
        self._model = model
        self.base = base

    def __call__(self, save_directory: StrPath, *args: Any, **options: Any) -> None:
        folders = [Path(save_directory, "" if name == "default" else name) for name in self._model.peft_config]
        files = [folder / peft.utils.SAFETENSORS_WEIGHTS_NAME for folder in folders]
        before = list(map(_stamp, files))
        type(self._model).save_pretrained(self._model, save_directory, *args, **options)
        metadata = {"format": "pt", _METADATA: msgspec.json.encode(self.base).decode()}
        for path, stamp in zip(files, before, strict=True):
            if options.get("is_main_process", True) and _stamp(path) != stamp:
                # Windows cannot replace a file that is mapped.
                store.save_file(
                    datamap.read_entries(FileSource(path, mmap_mode=None)), path, "safetensors", metadata=metadata
                )


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def base_of(model: peft.PeftModel) -> messages.Base:
    assert isinstance(model.save_pretrained, SavePretrained)
    return model.save_pretrained.base


def trained_on(adapter: str) -> messages.Base | None:
    path = os.path.join(expanded(adapter), peft.utils.SAFETENSORS_WEIGHTS_NAME)
    text = os.path.isfile(path) and go.adapter_metadata(datamap.open_map([FileSource(path)])).get(_METADATA)
    try:
        return msgspec.json.decode(text, type=messages.Base) if text else None
    except msgspec.DecodeError as failure:
        raise Error(f"{path!r} has a damaged record of its base: {failure}", Code.INVALID_EXTERNAL_DATA) from None


def bits_of(base: messages.Base | None) -> int | None:
    return min((int(bits) for bits in re.findall(r"\bint(\d)\b", " ".join(base.packing if base else ()))), default=None)
