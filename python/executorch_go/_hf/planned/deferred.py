"""Outputs that are computed only if somebody reads them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._errors import Code, Error

# accelerate converts every output to float32, and DDP may copy each.
_STAY_DEFERRED = {Tensor.float: torch.float32, Tensor.clone: None}
_NEED_NO_VALUES = {
    *(
        getattr(Tensor, name).__get__
        for name in "shape dtype device ndim is_cpu is_cuda is_meta requires_grad grad_fn".split()
    ),
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
    Tensor.__len__,
}


def later(compute: Callable[[], Any], what: str, state: Callable[[], object]) -> Callable[[], Any]:
    """Gives a function that computes once, with the modes and the random state of now, if the state is the same."""
    has_gradients, is_autocast = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    dtype, before = torch.get_autocast_dtype("cpu"), state()
    random_state = torch.get_rng_state()

    @functools.cache
    def result() -> Any:
        if state() != before:
            raise Error(
                f"a call's {what} are computed when they are first read, and the model has changed since the call. "
                "Read them before the optimizer's step",
                Code.INVALID_STATE,
            )
        autocast = torch.autocast("cpu", dtype, enabled=is_autocast)
        with torch.set_grad_enabled(has_gradients), autocast, torch.random.fork_rng(devices=[]):
            torch.set_rng_state(random_state)
            return compute()

    return result


def copy_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The caller may reuse its tensors' memory."""
    return {name: each.clone() if isinstance(each, Tensor) else each for name, each in arguments.items()}


class DeferredTensor(Tensor):
    compute: Callable[[], Tensor]
    sources: Sequence[Tensor]

    @staticmethod
    def of(
        compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, sources: Sequence[Tensor]
    ) -> Tensor:
        """`compute` gives the same tensor each time, and differentiates it by `sources`."""
        deferred: Tensor = _Defer.apply(compute, shape, dtype, *sources)  # type: ignore[no-untyped-call]
        return deferred

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES:
            with _torch_private.NoTorchFunction():
                return function(*args, **kwargs or {})
        if function in (Tensor.retain_grad, Tensor.register_hook):
            raise Error(
                "the loss of a call with labels is fused, so its logits get no gradient from it. "
                "Call the model without labels, and compute the loss from the logits",
                Code.NOT_SUPPORTED,
            )
        if function in _STAY_DEFERRED and not kwargs:
            (source,) = args
            changed = later(lambda: function(source.compute()), "logits", state=lambda: None)
            return cls.of(changed, source.shape, _STAY_DEFERRED[function] or source.dtype, source.sources)
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _torch_private.tree_map_only(cls, lambda each: each.compute(), (args, kwargs or {}))
        return function(*args, **kwargs)


class _Defer(torch.autograd.Function):
    """Most uses of a deferred tensor go to the computed one. This serves the rest, such as another Function."""

    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, *sources: Tensor
    ) -> Any:
        ctx.compute, ctx.sources = compute, sources
        ctx.set_materialize_grads(False)
        deferred = _torch_private.make_wrapper_subclass(DeferredTensor, shape, dtype=dtype, device=torch.device("cpu"))
        deferred.compute, deferred.sources = compute, sources
        return deferred

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return (None,) * (3 + len(ctx.sources))
        return None, None, None, *torch.autograd.grad(ctx.compute(), ctx.sources, gradient, True, allow_unused=True)


class DeferredCache(transformers.Cache):  # type: ignore[misc]
    """It becomes the cache that eager PyTorch would have returned."""

    def __init__(self, compute: Callable[[], transformers.Cache]) -> None:
        self._compute = compute

    def __repr__(self) -> str:
        return "DeferredCache()"

    def __getattr__(self, name: str) -> Any:
        # Others ask every output for such attributes as a dtype.
        if name not in vars(transformers.DynamicCache()):
            raise AttributeError(name)
        cache = self._compute()
        self.__class__, self.__dict__ = type(cache), vars(cache)
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.layers  # noqa: B018
        return self.__reduce_ex__(protocol)
