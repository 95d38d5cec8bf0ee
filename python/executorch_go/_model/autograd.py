"""Hands the gradients that a joint graph computed to autograd."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._engine import no_gradient
from executorch_go._errors import Code, Error
from executorch_go._native.messages import Method
from executorch_go._text import shaped


@dataclasses.dataclass(frozen=True)
class JointCall:
    method: Method
    where: str
    loss_index: int


def differentiable(call: JointCall, outputs: list[Any], parameters: list[Tensor]) -> Any:
    """Takes all of a joint graph's outputs, and returns the user's, joined to the parameters."""
    users = call.method.user_outputs
    gradients = outputs[users : call.method.first_parameter]
    for name, parameter, gradient in zip(call.method.parameters, parameters, gradients, strict=True):
        # Autograd rounds a float16 parameter's gradient, once `backward` has scaled it.
        dtypes = (parameter.dtype, torch.float32) if parameter.dtype is torch.float16 else (parameter.dtype,)
        if not isinstance(gradient, Tensor) or gradient.shape != parameter.shape or gradient.dtype not in dtypes:
            expected = shaped(parameter.dtype, parameter.shape)
            raise Error(f"{call.where} gave a gradient for {name!r} that is not {expected}", Code.INVALID_PROGRAM)
    return _JointStep.apply(call, gradients, *parameters, *outputs[:users])  # type: ignore[no-untyped-call]


class _JointStep(torch.autograd.Function):
    """The graph has run both passes, so backward only scales what forward kept."""

    @staticmethod
    def forward(ctx: Any, call: JointCall, gradients: list[Tensor], *parameters_then_outputs: Any) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*gradients)
        return no_gradient.detached(parameters_then_outputs[len(gradients) :])

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Any:
        call: JointCall = ctx.call
        needed = ctx.needs_input_grad[2:]
        # An output has a history of its own only if an input requires a gradient.
        if any(needed[len(call.method.parameters) :]):
            raise no_gradient.refusal(call.where)
        _require_only_the_loss(output_gradients, call.loss_index)
        if torch.is_grad_enabled():
            raise Error("the program has no second derivatives, so create_graph=True cannot work", Code.NOT_SUPPORTED)

        scale = output_gradients[call.loss_index]
        # A memory limit has no room for all the gradients both scaled and unscaled.
        gradients = _torch_private.drain_saved_tensors(ctx)
        scaled = [
            gradient * scale.reshape(()) if wanted and scale is not None else None
            for gradient, wanted in zip(gradients, needed, strict=False)
        ]
        return None, None, *scaled, *[None] * len(output_gradients)


def _require_only_the_loss(output_gradients: tuple[Tensor | None, ...], loss_index: int) -> None:
    for index, gradient in enumerate(output_gradients):
        if gradient is not None and (index != loss_index or gradient.numel() != 1 or gradient.is_complex()):
            raise Error(
                f"cannot differentiate output {index}: the program has gradients only of its loss, a single number "
                f"taken to be output {loss_index}. Detach the other outputs, or load with another loss_index",
                Code.NOT_SUPPORTED,
            )
