"""A program cannot be differentiated by its inputs or buffers. This makes trying an error, and never a silent zero."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from executorch_go import _torch_private
from executorch_go._errors import Code, Error


def refusal(where: str) -> Error:
    return Error(
        f"{where} has no gradients for its inputs or buffers, and one of them requires a gradient; "
        "detach its inputs, or call it under torch.no_grad(). A buffer that such a call wrote needs reset_state too",
        Code.NOT_SUPPORTED,
    )


def _refusal_of_weights(where: str) -> Error:
    return Error(
        f"this loss depends on a result of {where}, which is no joint graph, so the weights would get no "
        "gradient through it. To treat it as a constant, detach it, or call the method under torch.no_grad()",
        Code.NOT_SUPPORTED,
    )


def requiring_gradients(values: Iterable[Any]) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return []
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def refuse_tangents(values: Sequence[Any], where: str) -> None:
    if not _torch_private.is_inside_forward_ad():
        return
    if any(isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values):
        raise Error(f"{where} has no forward-mode derivatives", Code.NOT_SUPPORTED)


def refuse_transforms(where: str) -> None:
    if _torch_private.is_inside_transform():
        raise Error(
            f"{where} cannot take part in autograd inside a torch.func transform; use backward or torch.autograd.grad",
            Code.NOT_SUPPORTED,
        )


def detached(values: Sequence[Any]) -> tuple[Any, ...]:
    """New tensors over the same memory, to which autograd can give a history without touching a buffer's own."""
    return tuple(value.detach() if isinstance(value, Tensor) else value for value in values)


def joined(outputs: list[Any], tracked: Sequence[Tensor], where: str) -> Any:
    return _Refuse.apply(partial(refusal, where), outputs, *tracked)  # type: ignore[no-untyped-call]


def joined_to_weights(outputs: list[Any], trained: Sequence[Tensor], where: str) -> Any:
    """For a method that is no joint graph. The outputs keep any history that they have."""
    refuse_transforms(where)
    tracked = [*requiring_gradients(outputs), *trained]
    return _Refuse.apply(partial(_refusal_of_weights, where), outputs, *tracked)  # type: ignore[no-untyped-call]


class _Refuse(torch.autograd.Function):
    """Joins outputs to the tensors that they came from, and fails if a gradient ever comes that way."""

    @staticmethod
    def forward(ctx: Any, make_error: Callable[[], Error], outputs: list[Any], *_: Tensor) -> Any:
        ctx.make_error = make_error
        ctx.set_materialize_grads(False)
        return detached(outputs)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> Any:
        raise ctx.make_error()


class _RefuseInPlace(_Refuse):
    @staticmethod
    def forward(ctx: Any, make_error: Callable[[], Error], written: Any, *_: Tensor) -> Any:
        ctx.make_error = make_error
        ctx.mark_dirty(written)
        return written


def mark_written(written: Sequence[Any], tracked: Sequence[Tensor], where: str) -> None:
    """What a call wrote now depends on the tracked tensors, and so does a later call that reads it."""
    for tensor in written:
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and not tensor.is_inference():
            if tensor.is_leaf and tensor.requires_grad:
                continue
            _RefuseInPlace.apply(partial(refusal, where), tensor, *tracked)  # type: ignore[no-untyped-call]
