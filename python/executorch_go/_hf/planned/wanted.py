"""Finds the tokens whose hidden states a call's head will read, so that the backbone can skip padding."""

import contextvars
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from executorch_go._hf.batches import IGNORED_LABEL

# During a call of TRL's head, the tokens that it scores. It gives 0 for the rest.
by_trl: contextvars.ContextVar[Tensor | None] = contextvars.ContextVar("by_trl", default=None)


def watch_for_trl(model: nn.Module) -> None:
    """TRL does not pass its labels to the backbone."""
    model.register_forward_pre_hook(_begin_call, with_kwargs=True)
    model.register_forward_hook(_end_call, always_call=True)


def _begin_call(_model: nn.Module, _args: object, given: Mapping[str, Any]) -> None:
    if not given.get("fused_lm_head"):
        by_trl.set(None)
    elif isinstance(given.get("shift_labels"), Tensor):
        by_trl.set(given["shift_labels"] != IGNORED_LABEL)
    elif isinstance(given.get("labels"), Tensor):
        by_trl.set(_before(given["labels"] != IGNORED_LABEL))


def _end_call(*_: object) -> None:
    by_trl.set(None)


def by_the_loss(given: Mapping[str, Any]) -> Tensor | None:
    """All but padding that has no label, whether or not the model shifts its labels. None stands for all."""
    mask = given.get("attention_mask")
    labels = [given[name] for name in ("labels", "shift_labels") if given.get(name) is not None]
    if not all(isinstance(each, Tensor) and each.shape == labels[0].shape for each in [mask, *labels]):
        return None
    wanted: Tensor = given["attention_mask"] != 0
    for each in labels:
        wanted = wanted | (each != IGNORED_LABEL) | _before(each != IGNORED_LABEL)
    return None if wanted.all() else wanted


def _before(is_chosen: Tensor) -> Tensor:
    return nn.functional.pad(is_chosen[..., 1:], (0, 1))
