"""Stands in for transformers' recurrences and their short convolution.

Theirs loop over a row's chunks, which no graph for all lengths can do, and they let packed documents see each other.
"""

import contextlib
import contextvars
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.masking_utils import create_causal_mask

from executorch_go._engine.steps.modes import NoAutocast
from executorch_go._errors import Code, Error
from executorch_go._hf.models import substitutes
from executorch_go._recording import operators
from executorch_go._recording.step import is_recording

_NORM_EPSILON = 1e-6
# Those of Mamba 1 and of Kimi, whose state decays by a factor for each feature, and not one for each head.
_WITHOUT_STAND_IN = ("mamba_selective_scan", "chunk_kimi_delta_attention")


class _Packing(NamedTuple):
    positions: Tensor
    # The number of each token's.
    documents: Tensor


# It is set during a call with packed rows.
_packing: contextvars.ContextVar[_Packing | None] = contextvars.ContextVar("packing", default=None)


def offer(model: nn.Module) -> None:
    for file in _files_with_any(model):
        for name, function in (_FUNCTIONS | {"create_causal_mask": _causal_mask}).items():
            substitutes.offer(file, name, function)


def may_be_in(model: nn.Module) -> bool:
    return bool(_files_with_any(model))


def _files_with_any(model: nn.Module) -> list[object]:
    files = {sys.modules[type(each).__module__] for each in model.modules()}
    return [file for file in files if any(hasattr(file, name) for name in _FUNCTIONS)]


def _packing_of(position_ids: Tensor) -> _Packing:
    """As for transformers' attention, a document begins wherever a position does not follow the one before."""
    # A model that takes images may be given several kinds, of which the text's come first.
    positions = position_ids if position_ids.dim() == 2 else position_ids[0]
    before = nn.functional.pad(positions, (1, 0)).narrow(1, 0, positions.shape[1])
    return _Packing(positions, (positions != before + 1).cumsum(1))


def require_resets(model: nn.Module, position_ids: Tensor) -> None:
    has_other = any(hasattr(file, name) for file in _files_with_any(model) for name in _WITHOUT_STAND_IN)
    if has_other and _packing_of(position_ids).documents.diff(dim=1).any():
        raise Error(
            "this model's recurrent layers would carry their state from one packed document into the next; "
            "give each document a row of its own",
            Code.NOT_SUPPORTED,
        )


@contextlib.contextmanager
def within_documents(position_ids: Tensor) -> Iterator[None]:
    token = _packing.set(_packing_of(position_ids))
    try:
        yield
    finally:
        _packing.reset(token)


def _is_ours() -> bool:
    return is_recording() or _packing.get() is not None


def _documents_for(x: Tensor) -> Tensor | None:
    packing = _packing.get()
    return None if packing is None else packing.documents.expand(x.shape[:2])


def _causal_mask(*by_position: object, **given: Any) -> Any:
    """Granite 4 does not tell its attention of the documents."""
    packing = _packing.get()
    if packing is None or by_position or given.get("position_ids") is not None:
        return NotImplemented
    return create_causal_mask(**given | {"position_ids": packing.positions})


def _normalized(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + _NORM_EPSILON)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> Any:
    if not _is_ours() or initial_state is not None or output_final_state:
        return NotImplemented
    dtype, query, key = query.dtype, query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = _normalized(query), _normalized(key)
    scaled = query * query.shape[-1] ** -0.5
    with NoAutocast():
        return operators.recur(scaled, key, value, g, beta, _documents_for(value), True).to(dtype), None


def _scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: object,
) -> Any:
    if not _is_ours() or initial_states is not None or return_final_states:
        return NotImplemented
    step = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    step = nn.functional.softplus(step) if dt_softplus else step
    step, x = step.clamp(*dt_limit).float(), hidden_states.float()
    with NoAutocast():
        y = operators.recur(C, B, x, A.float() * step, step, _documents_for(x), False)
    return y if D is None else y + D.unsqueeze(-1) * x


def _convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: object,
) -> Any:
    """It takes and gives [row, channel, token], but computes with the channels last, as they lie in memory."""
    if not _is_ours():
        return NotImplemented
    x = hidden_states.transpose(1, 2)
    taps = weight.float().t().contiguous()
    y = _CausalConvolution.apply(x, taps, _documents_for(x), dilation)  # type: ignore[no-untyped-call]
    y = (y if bias is None else y + bias.float()).to(x.dtype)
    return (y if activation is None else ACT2FN[activation](y)).transpose(1, 2)


def _shifted(x: Tensor, documents: Tensor | None, distances: range) -> Iterator[Tensor]:
    """For each distance, what each token sees so far ahead of it within its document, in float32."""
    before, after = max(0, -min(distances)), max(0, *distances)
    padded = nn.functional.pad(x, (0, 0, before, after))
    for distance in distances:
        seen = padded.narrow(1, before + distance, x.shape[1]).float()
        if documents is not None and distance:
            theirs = nn.functional.pad(documents, (before, after)).narrow(1, before + distance, x.shape[1])
            seen = torch.where((theirs == documents).unsqueeze(-1), seen, 0)
        yield seen


def _weighted_sum(terms: Iterator[Tensor], taps: Tensor) -> Tensor:
    first, *others = (term * taps[position] for position, term in enumerate(terms))
    return sum(others, first)


class _CausalConvolution(torch.autograd.Function):
    """Each pass is a sum of shifted rows, which the planner fuses, and which ExecuTorch's runtime can compute."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, documents: Tensor | None, dilation: int) -> Tensor:
        ctx.distances, ctx.dtype = range((1 - len(taps)) * dilation, 1, dilation), x.dtype
        ctx.save_for_backward(x if taps.requires_grad else None, taps, documents)
        return _weighted_sum(_shifted(x, documents, ctx.distances), taps)

    @staticmethod
    def backward(ctx: Any, of_result: Tensor) -> Any:
        x, taps, documents = ctx.saved_tensors
        ahead = range(-ctx.distances.start, -1, -ctx.distances.step)
        of_x = _weighted_sum(_shifted(of_result, documents, ahead), taps).to(ctx.dtype)
        if x is None:
            return of_x, None, None, None
        of_taps = [(of_result * seen).sum((0, 1)) for seen in _shifted(x, documents, ctx.distances)]
        return of_x, torch.stack(of_taps), None, None


# Each model's file has its own copy of those that it uses.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _scan,
    "causal_conv1d_fn": _convolution,
}
