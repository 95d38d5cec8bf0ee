"""ExecuTorchResult, which ExecuTorch 1.6 returns in place of a torch tensor on request."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from executorch_go._engine.foreign import as_tensor
from executorch_go._errors import Code, Error

OUTPUT_VARIABLE = "EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"


class ExecuTorchResult:
    """An output that is read through NumPy or DLPack."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as NumPy's are."""
        return tuple(stride * self._tensor.itemsize for stride in self._tensor.stride())

    @property
    def dtype(self) -> str:
        return str(self._tensor.dtype).removeprefix("torch.")

    @property
    def nbytes(self) -> int:
        return self._tensor.nbytes

    @property
    def device(self) -> str:
        return str(self._tensor.device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self._tensor.numpy()
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __dlpack__(
        self, stream: Any = None, *, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """`max_version` is passed over, as the protocol allows."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the result is on {self.device}, and is not moved")
        return (self._tensor.clone() if copy else self._tensor).__dlpack__(stream=stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self._tensor.__dlpack_device__()
        return int(kind), index

    def to_host(self) -> "ExecuTorchResult":
        """A copy in the CPU's memory."""
        return ExecuTorchResult(self._tensor.to("cpu", copy=True))

    @staticmethod
    def from_host(source: Any, device_index: int = 0) -> "ExecuTorchResult":
        """A copy on a CUDA device."""
        if not torch.cuda.is_available():
            raise Error("ExecuTorchResult.from_host needs CUDA, which this PyTorch does not find", Code.NOT_SUPPORTED)
        return ExecuTorchResult(as_tensor(source, "the source").to(torch.device("cuda", device_index)))

    def __repr__(self) -> str:
        return f"ExecuTorchResult(shape={self.shape}, dtype={self.dtype}, device={self.device})"


def as_asked(outputs: list[Any]) -> list[Any]:
    """Gives the tensors among a method's outputs in the form that ExecuTorch's variable asks for."""
    if os.environ.get(OUTPUT_VARIABLE) != "executorch":
        return outputs
    return [ExecuTorchResult(output) if isinstance(output, Tensor) else output for output in outputs]
