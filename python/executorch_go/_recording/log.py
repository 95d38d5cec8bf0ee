"""What the parts of one recording share."""

import bisect
import contextlib
import functools
import hashlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from executorch_go import _torch_private
from executorch_go._files import tensors
from executorch_go._native.messages import RecordedOperation, RecordedResult
from executorch_go._recording.traced import UnrecordableError


class Stored(NamedTuple):
    key: str
    # The graph converts it if the tensor has another.
    dtype: torch.dtype


class Keys:
    """How a program names each tensor that exists before a call."""

    def __init__(
        self,
        named: Mapping[Tensor, Stored],
        weights: Container[Tensor],
        parts_of: Callable[[Tensor], Sequence[Tensor]] = lambda _: (),
    ) -> None:
        """`weights` are those whose values may be others when the graph runs.

        A tensor with parts has no name. It is those, laid along their first dimension, in its own shape and dtype.
        """
        self._named = named
        self._weights = weights
        self.parts_of = parts_of
        # Those that have no name, such as a list of indices in the model's code.
        self.literals: dict[str, Tensor] = {}

    def of(self, tensor: Tensor) -> Stored:
        if tensor in self._named:
            return self._named[tensor]
        if not self.is_fixed(tensor):
            raise UnrecordableError("uses a weight of another module")
        dense = tensor.clone(memory_format=torch.contiguous_format)
        contents = str(tensors.layout_of(dense)).encode() + dense.view(-1).view(torch.uint8).numpy().tobytes()
        key = f"literal.{hashlib.sha256(contents).hexdigest()[:16]}"
        self.literals[key] = dense
        return Stored(key, tensor.dtype)

    def is_fixed(self, tensor: Tensor) -> bool:
        return type(tensor) is Tensor and not tensor.requires_grad and tensor not in self._weights


class Modules:
    """Follows which modules are running."""

    def __init__(self) -> None:
        self.names = [""]
        # The innermost is last. A failure leaves them there.
        self.running = [0]
        # From each of autograd's numbers on, its nodes are those of a module.
        self._first_nodes = [0]
        self._owners = [0]

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in model.named_modules():
                self.names.append(name)
                enter = functools.partial(self._enter, len(self.names) - 1)
                hooks.callback(module.register_forward_pre_hook(enter, prepend=True).remove)
                hooks.callback(module.register_forward_hook(self._leave).remove)
            yield

    def follow_backward(self) -> None:
        """In the backward pass, the module that runs is the one whose forward pass made the node."""
        node = _torch_private.running_node_number()
        if node is not None:
            self.running = [self._owners[bisect.bisect(self._first_nodes, node) - 1]]

    def _enter(self, module: int, *_: object) -> None:
        self.running.append(module)
        self._note_owner()

    def _leave(self, *_: object) -> None:
        self.running.pop()
        self._note_owner()

    def _note_owner(self) -> None:
        self._first_nodes.append(_torch_private.next_node_number())
        self._owners.append(self.running[-1])


class Log:
    def __init__(self, keys: Keys, modules: Modules) -> None:
        self.keys = keys
        self.modules = modules
        self.operations: list[RecordedOperation] = []

    def add(self, operation: RecordedOperation) -> int:
        self.operations.append(operation)
        return len(self.operations) - 1


def result_of(sizes: tuple[int, ...], dtype: torch.dtype) -> RecordedResult:
    return RecordedResult(tensors.name_of(dtype), list(sizes))
