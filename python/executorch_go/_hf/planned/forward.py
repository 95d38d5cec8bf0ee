"""What stands in for a module's `forward`."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from transformers.utils import ModelOutput

from executorch_go._engine.steps.modes import uncompiled
from executorch_go._recording.traced import UnrecordableError


class Forward:
    """It has the signature of the module's own, which `Trainer` and `generate` read."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        module.forward = self

    def __getstate__(self) -> dict[str, Any]:
        """A copy records its own graphs."""
        own = vars(type(self))
        return {
            name: each for name, each in vars(self).items() if not isinstance(own.get(name), functools.cached_property)
        }

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_unloaded():
            return functools.partial, (type(self.module).forward, self.module)
        return super().__reduce_ex__(protocol)

    def is_unloaded(self) -> bool:
        """After `merge_and_unload`, the model is transformers' alone."""
        raise NotImplementedError

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(type(self.module).forward, self.module)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        by_position = inspect.signature(self.__wrapped__).bind_partial(*args).arguments if args else {}
        return self.run(dict(**by_position, **kwargs))

    def run(self, given: dict[str, Any]) -> Any:
        raise NotImplementedError

    def own(self, given: Mapping[str, Any]) -> Any:
        return type(self.module).forward(self.module, **given)

    def as_asked(self, outputs: ModelOutput, given: Mapping[str, Any]) -> Any:
        wants_dict = given.get("return_dict")
        if wants_dict is None:
            wants_dict = getattr(self.module.config, "return_dict", True)
        return outputs if wants_dict else outputs.to_tuple()


def require_only(outputs: ModelOutput, names: list[str]) -> None:
    """A plan would drop any other output."""
    for name, value in outputs.items():
        if name not in names and not (isinstance(value, tuple) and not value):
            raise UnrecordableError(f"also returns {name}")
