"""Fetches a checkpoint from the Hugging Face hub into its usual cache."""

import contextlib
from pathlib import Path
from typing import Any

from executorch_go._errors import Code, Error

CONFIG_FILES = ["config.json", "generation_config.json"]
_CHECKPOINT_FILES = [*CONFIG_FILES, "model.safetensors.index.json", "model*.safetensors"]


def fetch(name: str, patterns: list[str], revision: str | None = None, *, needed: str = "*") -> str:
    """Returns the folder of the snapshot, which is named after its revision.

    Where the hub cannot be asked, a cached snapshot will do if it has a file that fits `needed`.
    """
    try:
        return _snapshot(name, revision=revision, allow_patterns=patterns)
    except Error:
        # The client asks for a listing of a revision, even if transformers has put all of its files in the cache.
        with contextlib.suppress(Error):
            cached = _snapshot(name, revision=revision, allow_patterns=patterns, local_files_only=True)
            if revision and any(Path(cached).glob(needed)):
                return cached
        raise


def fetch_checkpoint(name: str, revision: str) -> str:
    return fetch(name, _CHECKPOINT_FILES, revision, needed="*.safetensors")


def _snapshot(name: str, **options: Any) -> str:
    try:
        from huggingface_hub import snapshot_download

        return str(snapshot_download(name, **options))
    # The hub's client raises those of its HTTP library too.
    except Exception as failure:
        raise Error(f"{name!r} cannot be fetched from the hub: {failure}", Code.ACCESS_FAILED) from failure
