"""Passes memory between Go and Python by address, with its owner kept alive."""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
import numpy.typing as npt

from executorch_go._errors import BadTypeError, type_name

if TYPE_CHECKING:
    import torch

ByteArray: TypeAlias = npt.NDArray[np.uint8]
# Anything with the buffer protocol, which has no type before Python 3.12.
BytesLike: TypeAlias = Any


class _Foreign:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}


def at_address(address: int, size: int, owner: object) -> ByteArray:
    """Views memory that stays valid for as long as its owner lives."""
    return np.asarray(_Foreign(address, size, owner)) if size else np.empty(0, np.uint8)


def owner_of(data: ByteArray) -> Any:
    """For just what `at_address` has returned."""
    assert isinstance(data.base, _Foreign)
    return data.base.owner


def address_of(array: npt.NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def is_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    """Nothing can be a tensor before torch is imported."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def view_of(data: BytesLike, role: str) -> memoryview:
    try:
        return memoryview(data)
    except (TypeError, ValueError, BufferError):
        raise BadTypeError(f"{role} must be bytes-like, not {type_name(data)}") from None


def readable(data: BytesLike, role: str) -> ByteArray:
    """Views any bytes-like object. Only a strided one is copied."""
    view = view_of(data, role)
    return np.frombuffer(view if view.c_contiguous and view.nbytes else view.tobytes(), np.uint8)
