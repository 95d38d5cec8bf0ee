"""Spares the exporter work that does not change the program."""

import contextlib
import gc
from collections.abc import Hashable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor

_RARE_COLLECTIONS = 1_000_000


@contextlib.contextmanager
def while_tracing() -> Iterator[None]:
    """A .pte keeps no stack traces. And the collector would walk the growing graphs again and again."""
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(_RARE_COLLECTIONS)
        with mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True):
            yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def while_lowering() -> Iterator[None]:
    """Each of a dozen passes works out every symbolic shape again, though all layers and passes ask the same.

    Each also generates Python source for the graph, which nothing runs.
    """
    results: dict[Hashable, Any] = {}

    def call_once(_: object, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not hasattr(target, "_schema"):
            return target(*args, **kwargs)
        question = (target, _traits(args), _traits(list(kwargs.items())))
        if question not in results:
            results[question] = target(*args, **kwargs)
        return results[question]

    with (
        mock.patch.object(torch.fx.Interpreter, "call_function", call_once),
        mock.patch.object(torch.fx.GraphModule, "recompile", lambda _: None),
    ):
        yield


def _traits(value: Any) -> Hashable:
    """All that the shape, strides and dtype of an operator's result can depend on."""
    if isinstance(value, torch.Tensor):
        known = value.constant if isinstance(value, FakeTensor) else value
        if known is None:
            return value.dtype, _traits(value.shape), _traits(value.stride()), _traits(value.storage_offset())
        # A result that is computed from known numbers is known too, so those count.
        with torch.utils._python_dispatch._disable_current_modes():
            return (known.dtype, repr(known.item())) if known.dim() == 0 else object()
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.expr  # type: ignore[no-any-return]
    if isinstance(value, list | tuple):
        return tuple(map(_traits, value))
    return type(value).__name__, value
