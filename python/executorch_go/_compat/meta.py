"""What a method declares."""

import enum
from collections.abc import Sequence

from executorch_go._errors import BadIndexError
from executorch_go._files.loaders import whole_number
from executorch_go._native import go
from executorch_go._native.messages import Method, Value


class Verification(enum.Enum):
    """How thoroughly ExecuTorch checks a program when it loads it.

    The loaders accept a level for compatibility, and always verify the whole file.

    Attributes:
        Minimal: The level at which ExecuTorch makes only its basic checks.
        InternalConsistency: The level at which ExecuTorch also checks the structure of the file.
    """

    Minimal = 0
    InternalConsistency = 1

    def __index__(self) -> int:
        return self.value


class TensorInfo:
    """The shape and dtype that a program declares for one tensor. `MethodMeta` gives these."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def sizes(self) -> tuple[int, ...]:
        """Returns the tensor's shape. If the shape is dynamic, these are the upper bounds."""
        assert self._value.layout is not None
        return self._value.layout.sizes

    def dtype(self) -> int:
        """Returns the dtype as its number in ExecuTorch's `ScalarType`, such as 6 for float32."""
        assert self._value.layout is not None
        return [dtype.name for dtype in go.tables().dtypes].index(self._value.layout.dtype)

    def dtype_name(self) -> str:
        """Returns PyTorch's name for the dtype, such as `"float32"`."""
        assert self._value.layout is not None
        return self._value.layout.dtype

    def device(self) -> str:
        """Returns the device that the exporter placed the tensor on, such as `"cpu"` or `"cuda:0"`."""
        return self._value.device

    def is_memory_planned(self) -> bool:
        """Returns whether the exporter reserved room for the tensor in the program's own working memory."""
        return self._value.planned

    def nbytes(self) -> int:
        """Returns the tensor's size in bytes. If the shape is dynamic, this is the size at the upper bounds."""
        return self._value.nbytes

    def __repr__(self) -> str:
        return (
            f"TensorInfo(sizes={list(self.sizes())}, dtype={go.tables().dtypes[self.dtype()].title}, "
            f"is_memory_planned={self.is_memory_planned()}, nbytes={self.nbytes()})"
        )


class MethodMeta:
    """The inputs, outputs and named tensors that a method declares.

    `method_meta` of a module, a program or a method gives one. It needs no data files, and runs nothing.
    """

    def __init__(self, method: Method) -> None:
        self._method = method

    def name(self) -> str:
        """Returns the method's name."""
        return self._method.name

    def num_inputs(self) -> int:
        """Returns the number of inputs, including those that are not tensors."""
        return len(self._method.inputs)

    def num_outputs(self) -> int:
        """Returns the number of outputs. For a joint graph, that includes the gradients and the parameters."""
        return len(self._method.outputs)

    def num_attributes(self) -> int:
        """Returns the number of attributes, which are the tensors that have a name in the file."""
        return len(self._method.attributes)

    def input_tensor_meta(self, index: int) -> TensorInfo:
        """Describes an input that is a tensor.

        Args:
            index: The input's position, counted from 0.

        Raises:
            IndexError: If there is no such input, or it is not a tensor.
        """
        return self._tensor("input", self._method.inputs, index)

    def output_tensor_meta(self, index: int) -> TensorInfo:
        """Describes an output that is a tensor.

        Args:
            index: The output's position, counted from 0.

        Raises:
            IndexError: If there is no such output, or it is not a tensor.
        """
        return self._tensor("output", self._method.outputs, index)

    def attribute_tensor_meta(self, index: int) -> TensorInfo:
        """Describes a named tensor, such as a parameter or a buffer.

        Args:
            index: The attribute's position, counted from 0.

        Raises:
            IndexError: If there is no such attribute.
        """
        return self._tensor("attribute", self._method.attributes, index)

    def _tensor(self, role: str, values: Sequence[Value], index: int) -> TensorInfo:
        if not 0 <= whole_number(index, "the index") < len(values):
            raise BadIndexError(f"method {self.name()!r} has no {role} {index}: it has {len(values)}")
        if values[index].layout is None:
            raise BadIndexError(f"{role} {index} of method {self.name()!r} is {values[index].kind}, not a tensor")
        return TensorInfo(values[index])

    def __repr__(self) -> str:
        inputs, outputs = (
            [repr(TensorInfo(value)) if value.layout else value.kind for value in values]
            for values in (self._method.inputs, self._method.outputs)
        )
        return (
            f"MethodMeta(name={self.name()!r}, num_inputs={len(inputs)}, input_tensor_meta={inputs}, "
            f"num_outputs={len(outputs)}, output_tensor_meta={outputs})"
        )
