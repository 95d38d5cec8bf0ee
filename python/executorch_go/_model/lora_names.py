"""How LoRA's weights are named in a program and in PEFT's files."""

import re
from typing import NamedTuple

# PEFT wraps a model in these two attributes, and its files keep them.
ROOT = "base_model.model."

_ROOT = re.compile(r"(?:^|\.)base_model\.model\.")
# In memory, PEFT adds the adapter's name, usually "default". torchtune writes lora_a and lora_b.
_LAYER_FACTOR = re.compile(r"(.+)\.lora_([AaBb])(?:\.[^.]+)?\.(weight|bias)", re.DOTALL)
_EMBEDDING_FACTOR = re.compile(r"(.+)\.lora_embedding_([AB])(?:\.[^.]+)?", re.DOTALL)
_SAVED_COPY = re.compile(r"(.+?)\.modules_to_save(?:\.[^.]+(?=\.))?\.(.+)", re.DOTALL)
_ADAPTER_PARTS = frozenset(
    """lora_a lora_b lora_embedding_a lora_embedding_b lora_magnitude_vector lora_diag lora_monteclora_sampler
    trainable_tokens_delta modules_to_save""".split()
)


class Factor(NamedTuple):
    """A weight of plain LoRA."""

    module: str
    # "A", "B", or "bias" for the bias of B.
    role: str
    # Its name in a file of PEFT's, apart from the root.
    key: str


def factor_of(name: str) -> Factor | None:
    if parts := _LAYER_FACTOR.fullmatch(name):
        module, side, attribute = parts[1], parts[2].upper(), parts[3]
        if (side, attribute) == ("A", "bias"):
            return None
        return Factor(module, side if attribute == "weight" else "bias", f"{module}.lora_{side}.{attribute}")
    if parts := _EMBEDDING_FACTOR.fullmatch(name):
        return Factor(parts[1], parts[2], f"{parts[1]}.lora_embedding_{parts[2]}")
    return None


def saved_module_of(name: str) -> str | None:
    """The module that a weight is PEFT's trainable copy of, if it is one."""
    parts = _SAVED_COPY.fullmatch(name)
    return parts[1] if parts else None


def is_adapter_weight(name: str) -> bool:
    """True of the weights of LoRA and its variants, and of the copies that `modules_to_save` makes."""
    return not _ADAPTER_PARTS.isdisjoint(name.lower().split("."))


def file_form(name: str) -> str:
    """A name as PEFT would write it, with the prefix that it had."""
    if factor := factor_of(name):
        return factor.key
    parts = _SAVED_COPY.fullmatch(name)
    return f"{parts[1]}.{parts[2]}" if parts else name


def root_of(name: str) -> str:
    """The prefix up to the model that PEFT wrapped, or nothing if the name does not come from PEFT."""
    found = _ROOT.search(name)
    return name[: found.end()] if found else ""
