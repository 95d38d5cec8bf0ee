"""Makes tensors over bytes. Only this module of its package and `pages` import torch."""

from collections.abc import Sequence

import torch

from executorch_go import _torch_private
from executorch_go._errors import Code, Error
from executorch_go._files import memory
from executorch_go._layout import TensorLayout, memory_order, strides_of

# Quantized tensors need a scale that the files do not hold, so their integers are used.
_STORED_AS = {"qint8": "int8", "quint8": "uint8", "qint32": "int32", "quint4x2": "uint8", "quint2x4": "uint8"}


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _STORED_AS.get(name, name))
    return dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def layout_of(tensor: torch.Tensor) -> TensorLayout:
    """The layout that a tensor is stored in."""
    sizes = tuple(tensor.shape)
    return TensorLayout(name_of(tensor.dtype), sizes, memory_order(sizes, tensor.stride()))


def allocate(layout: TensorLayout, device: torch.device | str = "cpu") -> torch.Tensor:
    strides = strides_of(layout.sizes, layout.dim_order)
    try:
        return torch.empty_strided(layout.sizes, strides, dtype=dtype_named(layout.dtype), device=device)
    except RuntimeError as failure:
        raise Error(f"cannot allocate {layout}: {failure}", Code.MEMORY_ALLOCATION_FAILED) from None


def over(data: memory.ByteArray, layout: TensorLayout) -> torch.Tensor:
    """A tensor that views aligned bytes, and keeps them alive."""
    if not data.size:
        return allocate(layout)
    flat = torch.frombuffer(data, dtype=dtype_named(layout.dtype))
    return flat.as_strided(layout.sizes, strides_of(layout.sizes, layout.dim_order))


def dense(tensor: torch.Tensor, dim_order: Sequence[int], *, copy: bool = False) -> torch.Tensor:
    """The tensor itself if it is dense in that order, unless a copy is asked for."""
    ordered = tensor.permute(tuple(dim_order))
    if ordered.is_contiguous() and not copy:
        return tensor
    ordered = ordered.clone(memory_format=torch.contiguous_format)
    return ordered.permute(sorted(range(len(dim_order)), key=dim_order.__getitem__))


def may_share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    try:
        return _torch_private.is_alias_of(a, b)
    except NotImplementedError:
        # Under torch.vmap, tensors do not show their memory.
        return True


def bytes_under(tensor: torch.Tensor) -> memory.ByteArray:
    """The memory of a CPU tensor that is dense in some dim order."""
    return memory.at_address(tensor.data_ptr(), tensor.nbytes, tensor)


def require_plain(tensor: torch.Tensor, role: str) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise Error(f"{role} must be an ordinary dense tensor, not a sparse, nested, quantized or meta one")


def require_memory(tensor: torch.Tensor, role: str) -> None:
    """Go reads a tensor by address, which a wrapper subclass or a freed storage does not have."""
    require_plain(tensor, role)
    if tensor.numel() and not (tensor.untyped_storage().nbytes() and _address(tensor)):
        raise Error(f"{role} is a {type(tensor).__name__} that has no memory of its own")


def _address(tensor: torch.Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


def writable_bytes(tensor: torch.Tensor) -> memory.ByteArray:
    require_memory(tensor, "the destination")
    if tensor.device.type != "cpu":
        raise Error(f"the destination must be on the CPU, not on {tensor.device}")
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if not any(tensor.is_contiguous(memory_format=order) for order in formats) or tensor.is_conj() or tensor.is_neg():
        raise Error(f"the destination must be contiguous, but has strides {tensor.stride()} or a pending conjugation")
    # Autograd must learn that a tensor which it has saved is about to change.
    torch.autograd.graph.increment_version(tensor)
    return bytes_under(tensor)
