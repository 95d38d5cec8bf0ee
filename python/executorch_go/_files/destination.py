"""Checks the memory that a user asks us to fill."""

import numpy as np

from executorch_go._errors import BadTypeError, Error
from executorch_go._files import memory
from executorch_go._layout import TensorLayout, strides_of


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


def require_suited(destination: memory.BytesLike, layout: TensorLayout, key: str) -> None:
    """Refuses an array in which a tensor's bytes would read as other numbers. One of integers may stand for bytes."""
    if memory.is_tensor(destination):
        dtype, strides = str(destination.dtype).removeprefix("torch."), destination.stride()
    elif isinstance(destination, np.ndarray):
        dtype, strides = destination.dtype.name, tuple(step // destination.itemsize for step in destination.strides)
    else:
        return
    holds_bytes = dtype in ("uint8", "int8", "bytes8") or ("int" in dtype and "int" not in layout.dtype)
    if dtype != layout.dtype and not holds_bytes:
        raise Error(f"key {key!r} is {layout}, but the destination is {dtype}; copy from get() to convert it")
    if dtype == layout.dtype and tuple(destination.shape) == layout.sizes and 0 not in layout.sizes:
        stored = strides_of(layout.sizes, layout.dim_order)
        if any(size > 1 and have != want for size, have, want in zip(layout.sizes, strides, stored, strict=True)):
            raise Error(f"key {key!r} has strides {stored}, but the destination has {list(strides)}; copy from get()")
