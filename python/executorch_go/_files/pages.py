"""Ties a frozen weight to the loader's buffer that it lies in, through which all advice on its pages goes."""

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from executorch_go._files import memory
from executorch_go._native import go, runtime
from executorch_go._native.runtime import Handle

# The attribute of a storage, which all views of a weight share.
_PLACE = "_executorch_go_place"


class _Part(NamedTuple):
    buffer: Handle
    offset: int
    size: int


@dataclasses.dataclass(frozen=True, eq=False)
class _Place:
    part: _Part
    # The storage's own, which changes if it is given other memory, as by `share_memory_`.
    address: int
    # If the buffer is a private mapping, this may be a shared one of the same bytes.
    shared: memory.ByteArray | None

    @functools.cached_property
    def shared_storage(self) -> torch.UntypedStorage:
        assert self.shared is not None
        _, start, size = self.part
        twin = torch.frombuffer(self.shared[start : start + size], dtype=torch.uint8)
        note(twin, self.shared, start)
        return twin.untyped_storage()


def note(weight: Tensor, loaded: memory.ByteArray, start: int = 0, *, shared: memory.ByteArray | None = None) -> None:
    """The weight begins at `start` in the bytes that a source has loaded."""
    if weight.numel():
        storage = weight.untyped_storage()
        part = _Part(memory.owner_of(loaded), start, storage.nbytes())
        setattr(storage, _PLACE, _Place(part, storage.data_ptr(), shared))


def _place_of(weight: Tensor | None) -> _Place | None:
    """None if no file backs the weight, and in a forked child, which does without advice."""
    if weight is None or not weight.numel() or not runtime.reachable():
        return None
    storage = weight.untyped_storage()
    place: _Place | None = getattr(storage, _PLACE, None)
    return place if place and place.address == storage.data_ptr() else None


def _part_under(view: Tensor | None) -> _Part | None:
    place = _place_of(view)
    if view is None or place is None:
        return None
    elements = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    first = int(view.storage_offset())
    return _Part(place.part.buffer, place.part.offset + first * view.itemsize, elements * view.itemsize)


def read_ahead(weight: Tensor | None) -> None:
    """It takes any view of a weight."""
    if part := _part_under(weight):
        go.read_ahead(*part)


def release(weight: Tensor | None) -> None:
    """It takes any view of a weight, which keeps its values."""
    if part := _part_under(weight):
        go.evict(*part)


def releasable(weight: Tensor) -> Tensor:
    """A weight with the same values, to be only read.

    Linux cannot release a private mapping without the risk of losing a write, so a shared one stands in where none
    has been made.
    """
    place = _place_of(weight)
    if place is None or place.shared is None or not go.is_unwritten(*place.part):
        return weight
    return weight.new_empty(0).set_(place.shared_storage, weight.storage_offset(), weight.shape, weight.stride())
