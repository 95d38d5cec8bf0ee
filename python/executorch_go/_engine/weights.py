"""The tensors that a loaded program keeps between calls."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._files.layout import TensorLayout, from_wire
from executorch_go._files.program import Program, literal_of
from executorch_go._files.source import Range
from executorch_go._text import shaped

# A method and instance with a value's index, or "shared" with an offset.
StateKey: TypeAlias = tuple[Hashable, int]


def state_key(owner: Hashable, slot: dict[str, Any]) -> StateKey:
    return ("shared", slot["shared"]) if "shared" in slot else (owner, slot.get("value", 0))


def initial_value(program: Program, slot: dict[str, Any]) -> Tensor:
    """A private CPU copy of what the files hold for some state, or zeros."""
    tensor = tensors.allocate(from_wire(slot["layout"]))
    if "range" in slot:
        source, offset, _ = program.sources.range(slot["range"])
        source.load_into(offset, tensors.bytes_under(tensor))
    else:
        tensors.bytes_under(tensor).fill(0)
    return tensor


class Weights:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.state: dict[StateKey, Tensor] = {}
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
        self.device, self._constants = device, {}
        self.replaced = {name: tensor.to(device) for name, tensor in self.replaced.items()}

    def fill(self, program: Program, owner: Hashable, slot: dict[str, Any]) -> object:
        """What a plan's slot holds before its first step."""
        if slot["kind"] == "literal":
            return literal_of(slot)
        layout, name = from_wire(slot["layout"]), slot.get("name", "")
        if slot["kind"] == "empty":
            return tensors.allocate(layout, self.device)
        if slot["kind"] == "constant":
            stand_in = self.live.get(name, self.replaced.get(name))
            if stand_in is None:
                return self._constant(program.sources.range(slot["range"]), layout)
            return _as_declared(stand_in, layout, name)
        if slot.get("trainable") and name in self.live:
            return _as_declared(self.live[name], layout, name)
        key = state_key(owner, slot)
        if key not in self.state:
            self.state[key] = initial_value(program, slot).to(self.device)
        return _as_declared(self.state[key], layout, name)

    def _constant(self, stored: Range, layout: TensorLayout) -> Tensor:
        """A view of the read-only mapping, or a copy made straight from it on a GPU."""
        if (stored, layout) not in self._constants:
            alignment = tensors.dtype_named(layout.dtype).itemsize
            data = stored.source.load(stored.offset, stored.size, private=False, alignment=alignment)
            self._constants[stored, layout] = tensors.over(data, layout).to(self.device)
        return self._constants[stored, layout]


def _as_declared(tensor: Tensor, layout: TensorLayout, name: str) -> Tensor:
    """A method may mention a shared tensor only through a view of it."""
    if tensor.dtype is tensors.dtype_named(layout.dtype):
        if tensor.shape == layout.sizes:
            return tensor
        if tensor.numel() == torch.Size(layout.sizes).numel() and tensor.is_contiguous():
            return tensor.detach().view(layout.sizes)
    message = (
        f"{name or 'a shared buffer'!r} is {layout} in one method and {shaped(tensor.dtype, tensor.shape)} in another"
    )
    raise Error(message, Code.INVALID_PROGRAM)
