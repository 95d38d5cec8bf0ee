"""Checks the memory that a user asks us to fill."""

import numpy as np

from executorch_go._errors import BadTypeError, Error
from executorch_go._files import memory


def writable_bytes(destination: memory.BytesLike) -> memory.ByteArray:
    """Views the bytes of a contiguous buffer or CPU tensor, or refuses it."""
    if memory.is_tensor(destination):
        from executorch_go._files import tensors

        return tensors.writable_bytes(destination)
    view = memory.view_of(destination, "the destination")
    if view.readonly:
        raise Error("the destination is read-only")
    if not view.c_contiguous:
        raise Error(f"the destination must be contiguous, but has strides {view.strides}")
    if isinstance(destination, np.ndarray) and destination.dtype.hasobject:
        raise BadTypeError("the destination holds Python objects, not numbers")
    return np.frombuffer(view if view.nbytes else bytearray(), np.uint8)
