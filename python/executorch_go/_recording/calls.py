"""Records the calls that a model's own code makes of torch. They are the same for any strides, and for sizes of 1."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from executorch_go._native.messages import RecordedArgument, RecordedOperation, RecordedStep
from executorch_go._recording.log import Log, result_of
from executorch_go._recording.sizes import Comparisons, Size
from executorch_go._recording.traced import READS_VALUES, Traced, UnrecordableError

_GIVE_SIZES = {Tensor.shape.__get__, Tensor.size, Tensor.stride, Tensor.numel, Tensor.nelement, torch.numel}  # type: ignore[attr-defined]
# These read a tensor's memory without an operator.
_READ_VALUES = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_PLAIN = (bool, float, str, torch.dtype, type(None), type(...))
_MOST_RESULTS = 2**20


class _Value(NamedTuple):
    number: int
    # Those that its memory had had when a call returned it.
    earlier_writes: int


class TooManyCallsError(BaseException):
    """Stops a loop over a long batch, which could take minutes. No model's code catches it."""


class Calls(TorchFunctionMode):
    def __init__(self, log: Log, most: float) -> None:
        super().__init__()
        self._most = most
        self._log = log
        self._operations: dict[Hashable, int] = {}
        self._values: dict[Tensor, _Value] = {}
        self._older_tensors = 0
        self.comparisons = Comparisons(log)
        self.steps: list[RecordedStep] = []

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _READ_VALUES and not self._log.keys.is_fixed(args[0]):
            raise UnrecordableError(READS_VALUES)
        if function == _SET_DATA:
            raise UnrecordableError("assigns to a tensor's `.data`, which a graph cannot follow")
        self.comparisons.is_inside_torch = True
        try:
            result: Any = (_dropout if function is nn.functional.dropout else function)(*args, **kwargs or {})
            # No result shows how much of a tensor was written to.
            written = [args[0][args[1]]] if function is Tensor.__setitem__ and _is_slicing(args[1]) else []
        finally:
            self.comparisons.is_inside_torch = False

        if function in _GIVE_SIZES and isinstance(args[0], Traced):
            return self._watched(result)
        if function is Tensor.__len__:
            self.comparisons.note(result, escapes=True)
        elif function is Tensor.contiguous:
            # Whether it copies depends on the strides. If it does not, writes to the two must still be told apart.
            result = torch.ops.aten.alias(result)
            self._values[result] = _Value(self._value_of(args[0]).number, _writes_to(result))
        elif (results := _tensors_in(result) + written) or function is Tensor.__setitem__:
            self._add(function, (args, kwargs), results)
        return result

    def _watched(self, sizes: int | tuple[int, ...]) -> int | tuple[int, ...]:
        if isinstance(sizes, int):
            return Size.make(sizes, self.comparisons)
        return type(sizes)([Size.make(size, self.comparisons) for size in sizes])

    def _add(self, function: Callable[..., Any], arguments: object, results: list[Tensor]) -> None:
        numbers: list[int] = []
        reads: list[int] = []
        outline = self._outline(arguments, numbers, reads)
        forms = tuple((each.shape, each.dtype) for each in results)
        key = (function, outline, tuple(numbers), forms)
        if key not in self._operations:
            described = [RecordedArgument("ints", tuple(numbers))]
            operation = RecordedOperation(
                "computed", repr((function, outline)), described, [result_of(*form) for form in forms]
            )
            self._operations[key] = self._log.add(operation)
        for position, result in enumerate(results):
            self._values.setdefault(result, _Value(len(self.steps) * _MOST_RESULTS + position, _writes_to(result)))
        self.steps.append(RecordedStep(self._operations[key], reads, self._log.modules.running[-1]))
        if len(self.steps) > self._most:
            raise TooManyCallsError

    def _outline(self, argument: Any, numbers: list[int], reads: list[int]) -> Hashable:
        """All of an argument but its tensors and its integers, which go to the lists."""
        if isinstance(argument, Tensor):
            value = self._value_of(argument)
            # A write may reach it through a reshape that is a view at one shape, and a copy at another.
            reads += [value.number, _writes_to(argument) - value.earlier_writes]
            return "tensor"
        if isinstance(argument, _PLAIN):
            return repr(argument)
        if isinstance(argument, int):
            numbers.append(argument.real)
            return "int"
        if isinstance(argument, slice):
            argument = ("slice", argument.start, argument.stop, argument.step)
        elif isinstance(argument, dict):
            argument = tuple(argument.items())
        if isinstance(argument, tuple | list):
            return tuple([self._outline(each, numbers, reads) for each in argument])
        return type(argument).__name__

    def _value_of(self, tensor: Tensor) -> _Value:
        if tensor not in self._values:
            self._older_tensors += 1
            self._values[tensor] = _Value(-self._older_tensors, 0)
        return self._values[tensor]


def _dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """As one operator, whose mask the planner can draw again. It draws the same numbers as the CPU's parts would."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(x, p, True)[0]
    return nn.functional.dropout(x, p, training, inplace)


def _tensors_in(result: object) -> list[Tensor]:
    members = result if isinstance(result, tuple | list) else (result,)
    return [each for each in members if isinstance(each, Tensor)]


def _writes_to(tensor: Tensor) -> int:
    return tensor.memory.writes if isinstance(tensor, Traced) else 0


def _is_slicing(index: object) -> bool:
    """A mask selects a number of elements that only its values say."""
    parts = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(each, Tensor) and each.dtype in (torch.bool, torch.uint8) for each in parts)
