"""Spares ExecuTorch's exporter work that does not change the program."""

import contextlib
import gc
import itertools
from collections.abc import Hashable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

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
def remembering_shapes() -> Iterator[None]:
    """Each of a dozen passes works out every symbolic shape again, though all layers and passes ask the same."""
    results: dict[Hashable, Any] = {}

    def call_once(_: object, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A tracer must see each call, and a real tensor has values.
        is_for_shapes = hasattr(target, "_schema") and not _is_traced() and not _has_values(args)
        if not is_for_shapes:
            return target(*args, **kwargs)
        question = (target, torch._guards.active_fake_mode(), _traits(args), _traits(list(kwargs.items())))
        if question not in results:
            results[question] = target(*args, **kwargs)
        return results[question]

    with mock.patch.object(torch.fx.Interpreter, "call_function", call_once):
        yield


@contextlib.contextmanager
def decomposing_once() -> Iterator[None]:
    """Lowering first traces the whole graph only to make it functional, which the trace after that does too."""
    decompose = ExportedProgram.run_decompositions

    calls = itertools.count()

    def unless_first(program: ExportedProgram, table: Any = None, **options: Any) -> ExportedProgram:
        return program if next(calls) == 0 and table == {} else decompose(program, table, **options)

    with mock.patch.object(ExportedProgram, "run_decompositions", unless_first):
        yield


def _is_traced() -> bool:
    kinds = torch._C._TorchDispatchModeKey
    return any(torch.utils._python_dispatch._detect_infra_mode(kind) for kind in (kinds.PROXY, kinds.FUNCTIONAL))


def _has_values(args: Any) -> bool:
    return any(
        isinstance(each, torch.Tensor) and type(each) is not FakeTensor and each.dim() > 0 for each in tree_leaves(args)
    )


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
