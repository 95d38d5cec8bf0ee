"""Ties a frozen weight to the loader's buffer that it lies in, through which all advice on its pages goes."""

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from executorch_go._files import memory
from executorch_go._files.source import Range
from executorch_go._native import go
from executorch_go._native.runtime import Handle

# The attribute of a storage, which all views of a weight share.
_PLACE = "_executorch_go_place"


@dataclasses.dataclass(frozen=True, eq=False)
class _Place:
    buffer: Handle
    start: int
    # The storage's own, which changes if it is given other memory, as by `share_memory_`.
    address: int
    # It is set if the buffer is a private mapping.
    stored: Range | None

    @functools.cached_property
    def read_only(self) -> torch.UntypedStorage:
        """The same bytes in the file's shared mapping."""
        assert self.stored is not None
        source, offset, size = self.stored
        data = source.load(offset, size, private=False)
        twin = torch.frombuffer(data, dtype=torch.uint8)
        note(twin, data)
        return twin.untyped_storage()


class _Part(NamedTuple):
    buffer: Handle
    offset: int
    size: int


def note(weight: Tensor, loaded: memory.ByteArray, start: int = 0, *, private_copy_of: Range | None = None) -> None:
    """The weight begins at `start` in the bytes that a source has loaded."""
    if weight.numel():
        storage = weight.untyped_storage()
        setattr(storage, _PLACE, _Place(memory.owner_of(loaded), start, storage.data_ptr(), private_copy_of))


def _place_of(weight: Tensor) -> _Place | None:
    storage = weight.untyped_storage()
    place: _Place | None = getattr(storage, _PLACE, None)
    return place if place and weight.numel() and place.address == storage.data_ptr() else None


def _part_under(tensor: Tensor, place: _Place) -> _Part:
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return _Part(place.buffer, place.start + first * tensor.itemsize, elements * tensor.itemsize)


def read_ahead(weight: Tensor | None) -> None:
    """It takes any view of a weight, and ignores one that no file backs."""
    if weight is not None and (place := _place_of(weight)):
        go.read_ahead(*_part_under(weight, place))


def release(weight: Tensor | None) -> None:
    """Like `read_ahead`. The weight keeps its values."""
    if weight is not None and (place := _place_of(weight)):
        go.evict(*_part_under(weight, place))


def releasable(weight: Tensor) -> Tensor:
    """A weight with the same values, to be only read.

    Linux cannot release a private mapping without the risk of losing a write, so a shared one stands in where none
    has been made.
    """
    place = _place_of(weight)
    if place is None or place.stored is None or not go.is_unwritten(place.buffer, place.start, place.stored.size):
        return weight
    return weight.new_empty(0).set_(place.read_only, weight.storage_offset(), weight.shape, weight.stride())
