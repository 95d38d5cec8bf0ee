"""ExecuTorchResult, which ExecuTorch 1.6 returns in place of a torch tensor on request."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from executorch_go._engine.inputs.foreign import as_tensor
from executorch_go._errors import Code, Error

OUTPUT_VARIABLE = "EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"


class ExecuTorchResult:
    """An output in the form of ExecuTorch 1.6, which is read with `numpy.asarray` or `torch.from_dlpack`.

    `ExecuTorchModule` and `ExecuTorchMethod` return these in place of tensors if the environment variable
    `EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT` is `executorch`.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
        return tuple(self._tensor.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each dimension. It is in bytes, as in NumPy, and not in elements."""
        return tuple(stride * self._tensor.itemsize for stride in self._tensor.stride())

    @property
    def dtype(self) -> str:
        """PyTorch's name for the dtype, such as `"float32"`."""
        return str(self._tensor.dtype).removeprefix("torch.")

    @property
    def nbytes(self) -> int:
        """The size of all elements together, in bytes."""
        return self._tensor.nbytes

    @property
    def device(self) -> str:
        """The device that holds the elements, such as `"cpu"` or `"cuda:0"`."""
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
        """Returns a copy in the CPU's memory, even if the result is there already."""
        return ExecuTorchResult(self._tensor.to("cpu", copy=True))

    @staticmethod
    def from_host(source: Any, device_index: int = 0) -> "ExecuTorchResult":
        """Copies an array to a CUDA device.

        Args:
            source: A tensor, a NumPy array, a DLPack object or a buffer.
            device_index: The number of the CUDA device.

        Raises:
            Error: If PyTorch finds no CUDA device, or the source cannot be read as a tensor.
        """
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
