"""Quantizes a checkpoint once, and keeps the result in Hugging Face's cache."""

import hashlib
import os
from collections.abc import Mapping, Sequence

import huggingface_hub
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from executorch_go import _quantize
from executorch_go._files.datamap import Entry
from executorch_go._files.source import FileSource, Source
from executorch_go._hf.models import experts
from executorch_go._hf.models.keys import keys_for


def source_for(
    model: transformers.PreTrainedModel, sources: Sequence[Source], entries: Mapping[str, Entry], bits: int
) -> Source:
    """The same keys, with the weights of the backbone's linear layers, experts and tables, and of the head, packed."""
    keys = keys_for(model, model.state_dict(keep_vars=True), entries)
    layers = {*model.base_model.modules(), model.get_output_embeddings()}
    names = [
        f"{name}.weight"
        for name, each in model.named_modules()
        if each in layers and isinstance(each, nn.Linear | nn.Embedding | Conv1D)
    ]
    chosen = sorted({key for name in [*names, *experts.weights_in(model)] for key in keys.get(name, ())})

    paths = [source.path for source in sources if isinstance(source, FileSource)]
    stamps = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns, each.st_ino) for each in map(os.stat, paths)]
    folder = huggingface_hub.cached_assets_path("executorch_go", "packed", _digest(paths, chosen))
    path = folder / f"{_digest(stamps)}.int{bits}.ptd"
    if not path.exists():
        _quantize.pack(sources, chosen, path, bits=bits)
        # Those of the checkpoint as it was before.
        for outdated in set(folder.glob(f"*.int{bits}.ptd")) - {path}:
            outdated.unlink(missing_ok=True)
    return FileSource(path)


def _digest(*causes: object) -> str:
    return hashlib.sha256(repr(causes).encode()).hexdigest()[:16]
