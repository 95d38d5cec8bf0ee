"""Takes the inputs of a test or a comparison by name. For a language model, what a tokenizer gives is enough."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go._errors import BadTypeError
from executorch_go._files.program import Program
from executorch_go._hf.batches import IGNORED_LABEL
from executorch_go._model import keywords

# What tokenizers give beside the tokens, each with the value at which it changes nothing.
_IDLE_VALUES = {"attention_mask": 1, "token_type_ids": 0}


def by_position(program: Program, name: str, named: Mapping[str, Any]) -> list[Any]:
    method = program.method(name)
    names = method.signature.keywords.keys if method.signature.keywords else ()
    given = _completed(named, names) if "input_ids" in named and "input_ids" in names else named
    return keywords.flat_inputs(method, (), given, program.where(method))


def _completed(batch: Mapping[str, Any], names: Sequence[object]) -> dict[str, Any]:
    given = dict(batch)
    # Without `return_tensors`, one text gives a single list for each.
    is_one_text = isinstance(given["input_ids"], list) and _tensor_of(given, "input_ids").dim() == 1
    for name in given.keys() & {"input_ids", "labels", *_IDLE_VALUES}:
        tensor = _tensor_of(given, name)
        given[name] = tensor[None] if is_one_text and tensor.dim() == 1 else tensor
    ids = given["input_ids"]
    mask = given.get("attention_mask", torch.ones_like(ids))
    for name, idle in _IDLE_VALUES.items():
        if name not in names and name in given and (given[name] == idle).all():
            del given[name]
    defaults = {"attention_mask": mask, "labels": _labels_for(ids, mask)}
    return {name: value for name, value in defaults.items() if name in names} | given


def _labels_for(ids: Tensor, mask: Tensor) -> Tensor:
    """No padding is predicted, and nothing from padding."""
    if mask.shape != ids.shape or not ids.dim():
        return ids
    is_ignored = mask == 0
    is_ignored[..., 1:] |= mask[..., :-1] == 0
    return ids.masked_fill(is_ignored, IGNORED_LABEL)


def _tensor_of(given: Mapping[str, Any], name: str) -> Tensor:
    try:
        return torch.as_tensor(given[name])
    except (TypeError, ValueError, RuntimeError):
        raise BadTypeError(f"{name} must be rows of one length; call the tokenizer with padding=True") from None
