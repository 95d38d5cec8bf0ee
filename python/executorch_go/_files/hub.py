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
        with contextlib.suppress(Error):
            if revision is None:
                return fetch(name, patterns, _revision_of_config(name), needed=needed)
            # The client asks for a listing of a revision, even if transformers has put all of its files in the cache.
            cached = _snapshot(name, revision=revision, allow_patterns=patterns, local_files_only=True)
            if any(Path(cached).glob(needed)):
                return cached
        raise


def fetch_checkpoint(name: str, revision: str) -> str:
    return fetch(name, _CHECKPOINT_FILES, revision, needed="*.safetensors")


def _revision_of_config(name: str) -> str:
    """The one that transformers would load. A mirror may serve its files, and name another as the newest."""
    return Path(_ask("hf_hub_download", name, filename=CONFIG_FILES[0])).parent.name


def _snapshot(name: str, **options: Any) -> str:
    return _ask("snapshot_download", name, **options)


def _ask(function: str, name: str, **options: Any) -> str:
    try:
        import huggingface_hub

        return str(getattr(huggingface_hub, function)(name, **options))
    # The hub's client raises those of its HTTP library too.
    except Exception as failure:
        raise Error(f"{name!r} cannot be fetched from the hub: {failure}", Code.ACCESS_FAILED) from failure
