"""Lets a model compute in its own dtype with weights that stay mapped in another."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from executorch_go import _torch_private
from executorch_go._hf.models import frozen

# A part of a weight this large is still in cache when it has been converted.
_ELEMENTS_AT_ONCE = 2**19


class Conversions:
    """A module whose weights are stored in another dtype has converted ones only while it runs."""

    def __init__(self, model: nn.Module, filled: Mapping[Tensor, frozen.Frozen], dtype: torch.dtype) -> None:
        self._model = model
        kind: type = type(model)
        self._class = kind
        self._pending: list[tuple[nn.Module, dict[str, torch.dtype]]] = []
        for module in model.modules():
            dtypes = {
                name: filled[tensor].dtype
                for name, tensor in frozen.named_tensors(module, recurse=False)
                if tensor in filled and filled[tensor].dtype != tensor.dtype
            }
            if dtypes:
                module.forward = _converting_forward(module, dtypes)
                self._pending.append((module, dtypes))
        if self._pending:
            model.__class__ = _with_dtype(self._class, dtype)

    def make_lasting(self) -> None:
        """Converts every weight for good. What is added to one would otherwise be rounded to its stored dtype."""
        for module, dtypes in self._pending:
            del module.forward
            for name, dtype in dtypes.items():
                weight = getattr(module, name)
                weight.data = weight.data.to(dtype)
        self._pending = []
        self._model.__class__ = self._class


@functools.cache
def _with_dtype(kind: type, dtype: torch.dtype) -> type:
    """transformers would take a model's dtype from its first weight."""

    def reduce(model: nn.Module, protocol: int) -> tuple[object, ...]:
        return _blank, (kind, dtype), vars(model)

    return type(kind.__name__, (kind,), {"dtype": dtype, "__module__": kind.__module__, "__reduce_ex__": reduce})


def _blank(kind: type, dtype: torch.dtype) -> object:
    return object.__new__(_with_dtype(kind, dtype))


def _converting_forward(module: nn.Module, dtypes: Mapping[str, torch.dtype]) -> Callable[..., object]:
    if type(module) is nn.Embedding:
        return functools.partial(_converted_rows, module, dtypes["weight"])
    if type(module) is nn.Linear and "weight" in dtypes:
        return functools.partial(_linear_in_parts, module)
    return functools.partial(_converted_call, module, dtypes)


def _converted_rows(table: nn.Embedding, dtype: torch.dtype, indices: Tensor) -> Tensor:
    return nn.Embedding.forward(table, indices).to(dtype)


def _linear_in_parts(layer: nn.Linear, x: Tensor) -> Tensor:
    parts = layer.weight.split(max(1, _ELEMENTS_AT_ONCE // layer.in_features))
    y = torch.cat([nn.functional.linear(x, part.to(x.dtype)) for part in parts], dim=-1)
    return y if layer.bias is None else y + layer.bias.to(x.dtype)


def _converted_call(module: nn.Module, dtypes: Mapping[str, torch.dtype], *args: object, **kwargs: object) -> object:
    _, parameters, buffers = _torch_private.tables_of(module)
    tables = {name: parameters if name in parameters else buffers for name in dtypes}
    stored = {name: getattr(module, name) for name in dtypes}
    try:
        for name, dtype in dtypes.items():
            tables[name][name] = stored[name].to(dtype)
        return type(module).forward(module, *args, **kwargs)
    finally:
        for name, tensor in stored.items():
            tables[name][name] = tensor
