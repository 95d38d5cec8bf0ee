"""PEFT's folder format for LoRA adapters."""

import collections
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from executorch_go._errors import BadTypeError, Code, Error
from executorch_go._files import store
from executorch_go._model.naming import without_adapter_name

_WEIGHTS, _CONFIG = "adapter_model.safetensors", "adapter_config.json"
_KEY = re.compile(r"(?:.*?\.)??base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight", re.DOTALL)


def save(weights: Mapping[str, Tensor], folder: Path, lora_alpha: float, config: Mapping[str, Any]) -> None:
    if isinstance(lora_alpha, bool) or not isinstance(lora_alpha, int | float) or not 0 < lora_alpha < math.inf:
        raise Error(f"lora_alpha must be the positive number that the model was exported with, not {lora_alpha!r}")
    pairs: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for name, tensor in weights.items():
        if not (parts := _KEY.fullmatch(without_adapter_name(name))):
            raise Error(
                f"{name!r} is not a plain LoRA weight of a model from get_peft_model, so PEFT cannot load it",
                Code.NOT_SUPPORTED,
            )
        if pairs[parts["module"]].setdefault(parts["side"], tensor) is not tensor:
            raise Error(
                f"{parts['module']!r} has more than one adapter, and a PEFT folder holds one", Code.NOT_SUPPORTED
            )
    if not pairs:
        raise Error("the program has no LoRA weights to save", Code.NOT_FOUND)
    for module, pair in pairs.items():
        if len(pair) != 2 or pair["A"].shape[:1] != pair["B"].shape[1:2]:
            raise Error(f"{module!r} lacks a matching pair of lora_A and lora_B", Code.NOT_SUPPORTED)

    ranks = {module: pair["A"].shape[0] for module, pair in pairs.items()}
    usual = collections.Counter(ranks.values()).most_common(1)[0][0]
    derived = {
        "peft_type": "LORA",
        "r": usual,
        "lora_alpha": lora_alpha,
        "target_modules": sorted(pairs),
        "rank_pattern": {module: rank for module, rank in ranks.items() if rank != usual},
        "inference_mode": True,
    }
    try:
        # PEFT keeps some fields as sets.
        text = json.dumps(derived | dict(config), indent=2, default=sorted) + "\n"
    except TypeError as failure:
        raise BadTypeError(f"the configuration cannot be written as JSON: {failure}") from None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as failure:
        raise Error(f"cannot create {str(folder)!r}: {failure.strerror}", Code.ACCESS_FAILED) from None
    keyed = {f"base_model.model.{m}.lora_{side}.weight": t for m, pair in pairs.items() for side, t in pair.items()}
    store.save_file(keyed, folder / _WEIGHTS, "safetensors")
    store.write_bytes(text.encode(), folder / _CONFIG)


def weights_file(folder: Path) -> Path:
    """Refuses the variants whose weights would give wrong results in a plain LoRA graph."""
    if not (folder / _WEIGHTS).exists():
        hint = (
            "; adapter_model.bin is a pickle, so save it with safe_serialization=True"
            * (folder / "adapter_model.bin").exists()
        )
        raise Error(f"{str(folder)!r} has no {_WEIGHTS}{hint}", Code.ACCESS_FAILED)
    try:
        config = dict(json.loads((folder / _CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as failure:
        raise Error(f"cannot read {str(folder / _CONFIG)!r}: {failure}", Code.INVALID_EXTERNAL_DATA) from None
    if config.get("peft_type") != "LORA" or config.get("use_dora"):
        kind = "DoRA" if config.get("use_dora") else config.get("peft_type")
        raise Error(f"{str(folder)!r} holds a {kind!r} adapter, and only plain LoRA is supported", Code.NOT_SUPPORTED)
    return folder / _WEIGHTS
