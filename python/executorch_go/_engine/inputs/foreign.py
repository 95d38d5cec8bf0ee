"""Takes other libraries' arrays as tensors: NumPy's, those with DLPack, and buffers such as a memoryview."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from executorch_go._errors import Error, type_name


def is_array(given: object) -> bool:
    return isinstance(given, Tensor | np.ndarray) or _has_dlpack(given) or _is_buffer(given)


def _has_dlpack(given: object) -> bool:
    return hasattr(given, "__dlpack__") or type(given).__name__ == "PyCapsule"


def _is_buffer(given: Any) -> bool:
    try:
        memoryview(given).release()
    except (TypeError, ValueError):
        return False
    return True


def adopted(given: Any, role: str) -> Any:
    """A tensor or a NumPy array over the same memory, which is what the rest knows. Anything else stays as it is.

    A DLPack capsule can be adopted only once.
    """
    if isinstance(given, Tensor | np.ndarray | np.generic):
        return given
    try:
        if _has_dlpack(given):
            return from_dlpack(given)
        return np.asarray(memoryview(given)) if _is_buffer(given) else given
    except (BufferError, RuntimeError, TypeError, ValueError) as failure:
        raise Error(f"{role} is {type_name(given)}, which cannot be read as a tensor: {failure}") from None


def as_tensor(given: Any, role: str) -> Tensor:
    given = adopted(given, role)
    if isinstance(given, np.ndarray | np.generic):
        return _from_array(np.asarray(given), role)
    if not isinstance(given, Tensor):
        raise Error(f"{role} must be a tensor, but is {type_name(given)}")
    return given


def _from_array(array: npt.NDArray[Any], role: str) -> Tensor:
    if not (array.flags.writeable and array.flags.aligned and array.dtype.isnative) or any(
        stride < 0 or stride % array.itemsize for stride in array.strides
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise Error(f"{role} has NumPy dtype {array.dtype}, which PyTorch lacks") from None
