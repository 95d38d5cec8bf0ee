"""The tensors that a loaded program keeps between calls."""

import dataclasses
from typing import Any, TypeAlias

import torch
from torch import Tensor

from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._files.layout import TensorLayout, from_wire
from executorch_go._files.program import Program, literal_of
from executorch_go._files.source import Range
from executorch_go._text import shaped

# A method's name with a value's index, or None with an offset in the shared arena.
StateKey: TypeAlias = tuple[str | None, int]
State: TypeAlias = dict[StateKey, Tensor]


@dataclasses.dataclass(frozen=True)
class Variable:
    """A slot that is filled anew for each call: a parameter, a buffer, or a constant that one of those replaces."""

    slot: int
    name: str
    layout: TensorLayout
    # None for a replaced constant.
    key: StateKey | None
    trainable: bool
    written: bool
    # Where the files hold its first value, if they do.
    start: Range | None

    @property
    def is_buffer(self) -> bool:
        return self.key is not None and not self.trainable

    def initial_value(self) -> Tensor:
        """A private CPU copy of what the files hold, or zeros."""
        tensor = tensors.allocate(self.layout)
        if self.start is None:
            tensors.bytes_under(tensor).fill(0)
        else:
            self.start.source.load_into(self.start.offset, tensors.bytes_under(tensor))
        return tensor


def variable_of(program: Program, method_name: str, number: int, slot: dict[str, Any]) -> Variable:
    key = (None, slot["shared"]) if "shared" in slot else (method_name, slot.get("value", 0))
    return Variable(
        slot=number,
        name=slot.get("name", ""),
        layout=from_wire(slot["layout"]),
        key=key if slot["kind"] == "state" else None,
        trainable=slot.get("trainable", False),
        written=slot.get("written", False),
        start=program.sources.range(slot["range"]) if "range" in slot else None,
    )


class Weights:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.state: State = {}
        # These stand in for the constants and parameters of their names. Live ones change between calls.
        self.live: dict[str, Tensor] = {}
        self.replaced: dict[str, Tensor] = {}
        self._constants: dict[tuple[Range, TensorLayout], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_constants": {}}

    def release(self) -> None:
        """Keeps only an adapter, which may still be saved."""
        self.state, self.live, self._constants = {}, {}, {}

    def move(self, device: torch.device) -> None:
        """Moves the constants. Whoever owns the state moves that."""
        moved = {name: tensor.to(device) for name, tensor in self.replaced.items()}
        self.device, self.replaced, self._constants = device, moved, {}

    def varies(self, slot: dict[str, Any]) -> bool:
        kind = slot.get("kind")
        return kind == "state" or (kind == "constant" and slot.get("name") in self.live)

    def fill(self, program: Program, slot: dict[str, Any]) -> object:
        """What a plan's slot holds before its first step, unless it varies."""
        if slot["kind"] == "literal":
            return literal_of(slot)
        layout, name = from_wire(slot["layout"]), slot.get("name", "")
        if slot["kind"] == "empty":
            return tensors.allocate(layout, self.device)
        if name in self.replaced:
            require_fit(self.replaced[name], layout, name)
            return self.replaced[name].reshape(layout.sizes)
        return self._constant(program.sources.range(slot["range"]), layout)

    def current(self, variable: Variable, own_state: State | None = None) -> Tensor:
        """A variable's tensor, which is made at first use. `own_state` holds what methods do not share."""
        key = variable.key
        if key is None or (variable.trainable and variable.name in self.live):
            return self.live[variable.name]
        state = self.state if own_state is None or key[0] is None else own_state
        if key not in state:
            # A tensor made in inference mode could not be updated outside it.
            with torch._C._InferenceMode(False):
                state[key] = variable.initial_value().to(self.device)
        return state[key]

    def _constant(self, stored: Range, layout: TensorLayout) -> Tensor:
        """A view of the read-only mapping, or a copy made straight from it on a GPU."""
        if (stored, layout) not in self._constants:
            alignment = tensors.dtype_named(layout.dtype).itemsize
            data = stored.source.load(stored.offset, stored.size, private=False, alignment=alignment)
            self._constants[stored, layout] = tensors.over(data, layout).to(self.device)
        return self._constants[stored, layout]


def require_fit(tensor: Tensor, layout: TensorLayout, name: str) -> None:
    """A method may mention a shared tensor only through a view of it, so the shapes need not be equal."""
    if tensor.dtype is not tensors.dtype_named(layout.dtype) or tensor.numel() != torch.Size(layout.sizes).numel():
        other = shaped(tensor.dtype, tensor.shape)
        raise Error(
            f"{name or 'a shared buffer'!r} is {layout} in one method and {other} in another", Code.INVALID_PROGRAM
        )
