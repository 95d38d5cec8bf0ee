"""Our own operators, as torch's dispatcher and autograd know them. A recording takes each as one step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from executorch_go._engine.operators import experts, recurrence

NAMESPACE = "executorch_go"
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
_RECURRENCE = "Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor rate, Tensor? documents, bool corrects"


def _define(schema: str, compute: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, allocate, "Meta")
    return getattr(torch.ops.executorch_go, name).default


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _empty_product(x: Tensor, choices: Tensor, weights: Tensor, transposed: bool, sums: bool) -> Tensor:
    return x.new_empty((*choices.shape[: 1 if sums else 2], weights.shape[1 if transposed else 2]))


recur = _define(f"recurrence({_RECURRENCE}) -> Tensor", recurrence.forward, lambda *given: _like(given[2]))
_recur_backward = _define(
    f"recurrence_backward({_RECURRENCE}, Tensor of_result) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    recurrence.backward,
    lambda *given: tuple(map(_like, given[:5])),
)
expert_product = _define(
    "expert_product(Tensor x, Tensor choices, Tensor weights, bool transposed, bool sums) -> Tensor",
    experts.product,
    _empty_product,
)
_expert_weight_gradient = _define(
    "expert_weight_gradient(Tensor left, Tensor right, Tensor choices, int experts) -> Tensor",
    experts.weight_gradient,
    lambda left, right, _, count: left.new_empty((count, left.shape[-1], right.shape[-1])),
)


def _keep_for_recurrence(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.corrects = inputs
    ctx.save_for_backward(*tensors)


def _through_recurrence(ctx: Any, of_result: Tensor) -> tuple[Tensor | None, ...]:
    return *_recur_backward(*ctx.saved_tensors, ctx.corrects, of_result), None, None


def _keep_for_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, choices, weights, ctx.transposed, _ = inputs
    ctx.shares_rows = x.dim() == 2
    ctx.save_for_backward(x if weights.requires_grad else None, choices, weights)


def _through_product(ctx: Any, of_result: Tensor) -> tuple[Tensor | None, ...]:
    x, choices, weights = ctx.saved_tensors
    of_x = of_weights = None
    if ctx.needs_input_grad[0]:
        of_x = expert_product(of_result, choices, weights, not ctx.transposed, ctx.shares_rows)
    if x is not None:
        left, right = (of_result, x) if ctx.transposed else (x, of_result)
        of_weights = _expert_weight_gradient(left, right, choices, len(weights)).to(weights.dtype)
    return of_x, None, of_weights, None, None


torch.library.register_autograd(recur, _through_recurrence, setup_context=_keep_for_recurrence, lib=_LIBRARY)
torch.library.register_autograd(expert_product, _through_product, setup_context=_keep_for_product, lib=_LIBRARY)
