"""A tensor that has a shape and no values."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._layout import strides_of

_CPU = torch.device("cpu")


class UnrecordableError(Exception):
    """Its text says what a module does, and follows that module's name."""


READS_VALUES = "branches on the values of tensors, or makes a number or a shape of them, which a graph cannot do"
KEEPS_STATE = "keeps a tensor from one call to the next, and an export keeps no state"


class Form(NamedTuple):
    sizes: tuple[int, ...]
    # They decide which operators copy, and so which writes reach another tensor.
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        return Form(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @staticmethod
    def dense(sizes: tuple[int, ...], dtype: torch.dtype) -> "Form":
        return Form(sizes, tuple(strides_of(sizes, range(len(sizes)))), dtype)


@dataclasses.dataclass(slots=True)
class Memory:
    """What a tensor shares with its views."""

    # It is set for a tensor that outlives the call.
    name: str = ""
    is_frozen: bool = False
    writes: int = 0


class View(NamedTuple):
    """How a view was made: as one of the results of `operator(parent, *args, **kwargs)`."""

    parent: "Traced"
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int


class Traced(Tensor):
    """It says that it is on the CPU, so that models and ATen take the ways that they take there."""

    form: Form
    # The graph that it belongs to, and its value in that.
    graph: object
    value: int
    memory: Memory
    made_as: View | None
    # How many writes to its memory its value reflects.
    writes_seen: int

    __torch_function__ = _torch_private.disabled_torch_function  # type: ignore[assignment]

    @staticmethod
    def make(form: Form, graph: object, value: int) -> "Traced":
        sizes, strides, dtype = form
        tensor: Traced = _torch_private.make_wrapper_subclass(Traced, sizes, strides, dtype=dtype, device=_CPU)
        tensor.form = form
        tensor.graph = graph
        tensor.value = value
        tensor.memory = Memory()
        tensor.made_as = None
        tensor.writes_seen = 0
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> None:
        raise UnrecordableError("computes on another thread, where it cannot be recorded")

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.form.sizes, self.form.strides, dtype=self.form.dtype, device="meta")
