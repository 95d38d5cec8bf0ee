"""Fetches a checkpoint from the Hugging Face hub into its usual cache."""

from executorch_go._errors import Code, Error

CONFIG_FILES = ["config.json", "generation_config.json"]
CHECKPOINT_FILES = [*CONFIG_FILES, "model.safetensors.index.json", "model*.safetensors"]


def fetch(name: str, patterns: list[str], revision: str | None = None) -> str:
    """Returns the folder of the snapshot, which is named after its revision."""
    try:
        from huggingface_hub import snapshot_download

        return str(snapshot_download(name, revision=revision, allow_patterns=patterns))
    # The hub's client raises those of its HTTP library too.
    except Exception as failure:
        raise Error(f"{name!r} cannot be fetched from the hub: {failure}", Code.ACCESS_FAILED) from failure
