"""What a method declares."""

import enum
from collections.abc import Sequence

from executorch_go._errors import BadIndexError
from executorch_go._files.loaders import whole_number
from executorch_go._native import go
from executorch_go._native.messages import Method, Value


class Verification(enum.Enum):
    """Accepted for compatibility. Both levels verify the whole file."""

    Minimal = 0
    InternalConsistency = 1

    def __index__(self) -> int:
        return self.value


class TensorInfo:
    def __init__(self, value: Value) -> None:
        self._value = value

    def sizes(self) -> tuple[int, ...]:
        """Upper bounds, if the shape is dynamic."""
        assert self._value.layout is not None
        return self._value.layout.sizes

    def dtype(self) -> int:
        assert self._value.layout is not None
        return [dtype.name for dtype in go.tables().dtypes].index(self._value.layout.dtype)

    def dtype_name(self) -> str:
        """As torch spells it, such as "float32"."""
        assert self._value.layout is not None
        return self._value.layout.dtype

    def device(self) -> str:
        """Where the exporter placed the tensor: "cpu", or a name such as "cuda:0"."""
        return self._value.device

    def is_memory_planned(self) -> bool:
        return self._value.planned

    def nbytes(self) -> int:
        return self._value.nbytes

    def __repr__(self) -> str:
        return (
            f"TensorInfo(sizes={list(self.sizes())}, dtype={go.tables().dtypes[self.dtype()].title}, "
            f"is_memory_planned={self.is_memory_planned()}, nbytes={self.nbytes()})"
        )


class MethodMeta:
    def __init__(self, method: Method) -> None:
        self._method = method

    def name(self) -> str:
        return self._method.name

    def num_inputs(self) -> int:
        return len(self._method.inputs)

    def num_outputs(self) -> int:
        return len(self._method.outputs)

    def num_attributes(self) -> int:
        return len(self._method.attributes)

    def input_tensor_meta(self, index: int) -> TensorInfo:
        return self._tensor("input", self._method.inputs, index)

    def output_tensor_meta(self, index: int) -> TensorInfo:
        return self._tensor("output", self._method.outputs, index)

    def attribute_tensor_meta(self, index: int) -> TensorInfo:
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
