"""Hands the gradients that a joint graph computed to autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from executorch_go._errors import Code, Error


class JointStep(torch.autograd.Function):
    """The graph runs both passes at once, so backward only scales what forward kept."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], tuple[list[Any], list[Tensor]]], loss_index: int, *tensors: Tensor) -> Any:
        """`tensors` are the parameters, and then any inputs that require a gradient."""
        outputs, gradients = run()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*gradients)
        ctx.loss_index, ctx.has_differentiable_inputs = loss_index, len(tensors) > len(gradients)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Any:
        for index, gradient in enumerate(output_gradients):
            if gradient is not None and (index != ctx.loss_index or gradient.numel() != 1):
                raise Error(
                    f"cannot differentiate output {index}: the program has gradients only of its loss, a single number "
                    f"taken to be output {ctx.loss_index}. Detach the other outputs, or load with another loss_index",
                    Code.NOT_SUPPORTED,
                )
        if ctx.has_differentiable_inputs:
            raise Error("the program has gradients only for its parameters; detach its inputs", Code.NOT_SUPPORTED)
        if torch.is_grad_enabled():
            raise Error("the program has no second derivatives, so create_graph=True cannot work", Code.NOT_SUPPORTED)
        scale = output_gradients[ctx.loss_index]
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(g * scale.reshape(()) if needed and scale is not None else None for g, needed in wanted)
