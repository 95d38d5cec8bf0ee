"""Sorts the arguments of a transformers model's call into a graph's inputs and its fixed options."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from executorch_go._hf.planned.graphs import UnservedError
from executorch_go._recording.traced import UnrecordableError

TOKENS = ("input_ids", "inputs_embeds")
# They ask for the outputs in some form, and are seen to apart from the graph.
MORE_OUTPUTS = ("output_attentions", "output_hidden_states")
_ABOUT_OUTPUTS = ("use_cache", "return_dict", *MORE_OUTPUTS)
# Of all numbers, only this one is read and differs between calls.
_ITEM_COUNT = "num_items_in_batch"
_FIXED_NUMBERS = ("logits_to_keep", "ignore_index")


class _Unread(NamedTuple):
    """Stands for an argument that a graph has no input for, such as the lengths that only flash attention reads."""

    name: str


class _Refusing:
    def __init__(self, name: str) -> None:
        self._name = name

    def __bool__(self) -> bool:
        raise UnrecordableError(f"reads its argument {self._name!r}, which a plan cannot take")

    def __getattr__(self, _: str) -> bool:
        return bool(self)

    __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = __getitem__ = __getattr__  # type: ignore[assignment]


class Arguments(NamedTuple):
    inputs: dict[str, Tensor]
    options: tuple[tuple[str, Hashable], ...]

    def for_recording(self) -> dict[str, Any]:
        fixed = {name: _Refusing(name) if isinstance(value, _Unread) else value for name, value in self.options}
        return fixed | dict.fromkeys(("use_cache", *MORE_OUTPUTS), False) | {"return_dict": True}


def sort(given: Mapping[str, Any], *, counts_items: bool) -> Arguments:
    """Raises UnservedError. `counts_items` is for a call that computes the loss."""
    named = {name: value for name, value in given.items() if not _is_idle(name, value)}
    tokens = [name for name in TOKENS if isinstance(named.get(name), Tensor)]
    if len(tokens) != 1 or named[tokens[0]].dim() != 2 + TOKENS.index(tokens[0]):
        raise UnservedError("it has no batch of input_ids or of inputs_embeds")
    inputs = {tokens[0]: named.pop(tokens[0])}
    rows, length = shape = inputs[tokens[0]].shape[:2]
    if not rows or length < 2:
        raise UnservedError("its rows have fewer than two tokens")
    # Without either, the model attends to all. That can share the graph of calls with a mask.
    if "position_ids" not in named:
        named.setdefault("attention_mask", torch.ones(shape, dtype=torch.int64))
    count = named.pop(_ITEM_COUNT, None)

    options = []
    for name, value in sorted(named.items()):
        if isinstance(value, Tensor) and value.shape in (shape, (1, length) if name == "position_ids" else shape):
            inputs[name] = value.expand(shape)
        else:
            is_fixed = isinstance(value, bool | str) or (name in _FIXED_NUMBERS and isinstance(value, int))
            options.append((name, value if is_fixed else _Unread(name)))
    if counts_items and count is not None:
        inputs[_ITEM_COUNT] = torch.as_tensor(count).reshape(())
    return Arguments(inputs, tuple(options))


def _is_idle(name: str, value: object) -> bool:
    return value is None or name in _ABOUT_OUTPUTS
