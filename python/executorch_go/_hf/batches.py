"""Checks what a language model is called with. An input that would change its loss is used or refused."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._hf import extra
from executorch_go._native import messages
from executorch_go._text import quoted

IGNORED_LABEL = -100
INPUTS = ("input_ids", "attention_mask", "labels")
# Callers of transformers' models pass these, and they do not change a loss.
_HARMLESS = ("use_cache", "return_dict")


@dataclasses.dataclass(frozen=True)
class Bounds:
    rows: int
    length: int
    # 0 if the graph does not show it.
    vocabulary: int


def bound(by_position: Sequence[object], by_name: dict[str, object]) -> dict[str, object]:
    placed = dict(zip(INPUTS, by_position, strict=False))
    if len(by_position) > len(INPUTS) or any(by_name[name] is not None for name in placed):
        raise BadTypeError(f"the model takes {quoted(INPUTS)}, each either by position or by name")
    return by_name | placed


def checked(bounds: Bounds, input_ids: Any, attention_mask: Any, labels: Any) -> dict[str, Tensor]:
    if input_ids is None or labels is None:
        raise BadTypeError(
            "the model computes only a loss, so it needs input_ids and labels; for logits or text, use as_peft(). "
            "Trainer withholds the labels for compute_loss_func and for label smoothing, which need logits"
        )
    ids = _tokens(input_ids, "input_ids")
    mask = torch.ones_like(ids) if attention_mask is None else _tensor(attention_mask, "attention_mask")
    batch = {"input_ids": ids, "attention_mask": mask.ne(0).long(), "labels": _tokens(labels, "labels")}
    if ids.dim() != 2 or not ids.numel() or any(tensor.shape != ids.shape for tensor in batch.values()):
        shapes = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in batch.items())
        raise Error(f"the inputs must have one shape, of at least one row and one token, but {shapes}")
    if ids.shape[0] > bounds.rows or ids.shape[1] > bounds.length:
        raise Error(
            f"the batch has {ids.shape[0]} rows of {ids.shape[1]} tokens, but the model was exported with "
            f"--max-batch {bounds.rows} and --max-length {bounds.length}; use less, in evaluation too, or export again",
            Code.NOT_SUPPORTED,
        )
    if bounds.vocabulary and not ids.is_meta:
        predicted = batch["labels"][:, 1:]
        _require_in_vocabulary(ids, "input_ids", bounds.vocabulary)
        _require_in_vocabulary(predicted[predicted != IGNORED_LABEL], "labels", bounds.vocabulary)
    return batch


def _require_in_vocabulary(tokens: Tensor, name: str, vocabulary: int) -> None:
    outside = tokens[(tokens < 0) | (tokens >= vocabulary)]
    if not outside.numel():
        return
    token = int(outside[0])
    if token < 0:
        remedy = f"Pad input_ids with a real token, and only labels with {IGNORED_LABEL}"
    else:
        remedy = (
            "Use the base's own tokenizer. After adding tokens, call resize_token_embeddings on the base, save it and "
            "export that"
        )
    raise Error(f"{name} has the token {token}, but the model's vocabulary has {vocabulary} tokens. {remedy}")


def require_plain_positions(position_ids: Any, batch: Mapping[str, Tensor]) -> None:
    """The graph counts each row's positions from 0, and lets a token attend to all before it."""
    positions, mask = _tokens(position_ids, "position_ids").cpu(), batch["attention_mask"].cpu()
    rows, length = mask.shape
    if positions.shape not in ((rows, length), (1, length)):
        raise Error(f"position_ids is {list(positions.shape)}, but input_ids is {list(mask.shape)}")
    matters = mask.bool()
    matters[:, :-1] |= batch["labels"][:, 1:].cpu() != IGNORED_LABEL
    if (matters & (positions != torch.arange(length, device="cpu"))).any():
        raise Error(
            "position_ids must count 0, 1, 2 and so on along each row, since the graph cannot keep packed documents "
            "apart. Give each document a row of its own, and leave out position_ids that only skip left padding; or "
            "train as_peft()",
            Code.NOT_SUPPORTED,
        )


def require_idle_token_types(token_type_ids: Any, base: messages.ExportBase) -> None:
    """Many tokenizers give them to models that have no use for them."""
    with extra.importing():
        from executorch_go._hf.models import configs

    if configs.reads_token_types(base, are_zero=not _tensor(token_type_ids, "token_type_ids").any()):
        raise Error(
            "token_type_ids would change this model's loss, and the graph has no such input. Remove that column, or "
            "train as_peft()",
            Code.NOT_SUPPORTED,
        )


def refuse_others(inputs: Mapping[str, object]) -> None:
    unknown = [name for name, value in inputs.items() if not _is_idle(name, value)]
    if unknown:
        raise BadTypeError(f"the model has no input {quoted(unknown)}; its inputs are {quoted(INPUTS)}")


def _is_idle(name: str, value: object) -> bool:
    asks_for_no_output = value is False and name.startswith(("output_", "return_"))
    return value is None or asks_for_no_output or name in _HARMLESS


def _tensor(given: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise BadTypeError(f"{name} must be a tensor, and this {type_name(given)} does not make one") from None


def _tokens(given: Any, name: str) -> Tensor:
    tensor = _tensor(given, name)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
        raise Error(f"{name} must hold integers, not {tensor.dtype}")
    return tensor.long()
