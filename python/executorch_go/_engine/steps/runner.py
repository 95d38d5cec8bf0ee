"""What a session asks of a method, whether that runs as a plan on torch or in ExecuTorch's runtime."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from executorch_go._engine.steps.observers import Recorder


@dataclasses.dataclass(frozen=True)
class State:
    """The tensors, other than inputs and constants, that one call reads. ExecuTorch's runtime shows none."""

    all: Sequence[Tensor] = ()
    buffers: Sequence[Tensor] = ()
    written: Sequence[Tensor] = ()


class Runner(Protocol):
    @property
    def written_inputs(self) -> Sequence[int]:
        """The positions of the inputs that a call may write to."""

    @property
    def state(self) -> State: ...

    @property
    def may_have_buffers(self) -> bool: ...

    def suits(self, inputs: Sequence[Any]) -> bool:
        """Whether it takes these checked inputs. If not, the general variant does."""

    def run(self, inputs: Sequence[Any], uncopied_from: int | None, recorder: Recorder | None) -> list[Any]:
        """Takes checked inputs. An output that is a parameter or a buffer is a copy, except from `uncopied_from` on."""

    def attribute(self, name: str) -> Tensor | None:
        """The parameter or buffer itself, if there is one of that name."""

    def parameters(self) -> dict[str, Tensor]: ...
