"""Runs shipped files on ExecuTorch's runtime, and refuses them unless they give the trained model's logits."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from executorch_go import _quiet
from executorch_go._engine.steps.modes import NoAutocast
from executorch_go._errors import Code, Error
from executorch_go._hf.causal_lm import CausalLM
from executorch_go._hf.planned import peft_view
from executorch_go._hf.ship.design import FLOAT_BITS, MOST_LOGIT_ROWS, Design
from executorch_go._load import load

# A text goes in as in a chat: most of it in one call, a next turn in another, and its last tokens one by one.
_TURN_TOKENS, _SINGLE_TOKENS = 8, 4
# Over fewer positions, the difference scatters as that at a single one does.
_FEWEST_TO_AVERAGE = 8
# Bounds the reference's memory, which grows with the square of this.
_REFERENCE_TOKENS_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Limit:
    """On the logits' relative difference: over a text, and at any one position."""

    overall: float
    at_a_position: float


_FLOAT_LIMIT = Limit(overall=1e-3, at_a_position=3e-3)
# XNNPACK rounds activations to 8 bits, with weights of 4 bits as with those of 8.
# docs/reference/performance.md has measurements.
_QUANTIZED_LIMIT = Limit(overall=0.25, at_a_position=0.6)


@dataclasses.dataclass(frozen=True)
class Distance:
    largest_difference: float
    relative_difference: float
    agreeing_tokens: int
    tokens: int


class Check:
    def __init__(self, trained: CausalLM, design: Design, prompt: Sequence[int], *, fills_cache: bool) -> None:
        """Computes what the files must give. A text that fills the cache goes past any attention window."""
        self._trained = trained
        self._limit = _FLOAT_LIMIT if design.bits == FLOAT_BITS else _QUANTIZED_LIMIT
        ids = torch.tensor(prompt[: design.length], device="cpu")
        # The prompt comes last, so that it also shows whether anything is left of an earlier text.
        self._texts = [_lengthened(ids, design.length), ids] if fills_cache and len(ids) < design.length else [ids]
        self._expected = self._in_pytorch(over=trained, texts=self._texts)
        if not all(logits.isfinite().all() for logits in self._expected):
            raise Error("the trained model's logits are not finite; if training diverged, ship an earlier checkpoint")

    def require_fit_of(self, quantized: CausalLM, bits: int) -> None:
        """Whether the adapter works on a base that it was not trained on."""
        (actual,) = self._in_pytorch(over=quantized, texts=self._texts[-1:])
        excess = self._excess(actual, self._expected[-1], self._texts[-1])
        if excess:
            raise Error(
                f"the adapter was trained on a base that is not quantized, and with {bits} bits {excess}. "
                f"Ship more bits, or train after `executorch-go quantize --bits {bits}`"
            )

    def run(self, program: Path, data: Sequence[Path]) -> Distance:
        with load(program, list(data) or None) as shipped, torch.no_grad():
            results = [torch.cat([shipped(ids[None, at], at)[0] for at in _calls(len(ids))]) for ids in self._texts]
        for ids, actual, expected in zip(self._texts, results, self._expected, strict=True):
            excess = self._excess(actual, expected, ids)
            if excess:
                remedy = "this model cannot be shipped" if self._limit is _FLOAT_LIMIT else "try --bits 32"
                raise Error(f"on ExecuTorch's runtime, {excess}. Nothing was written; {remedy}", Code.NOT_SUPPORTED)
        actual, expected = torch.cat(results), torch.cat(self._expected)
        return Distance(
            largest_difference=(actual - expected).abs().max().item(),
            relative_difference=_relative_difference(actual, expected).item(),
            agreeing_tokens=int((actual.argmax(-1) == expected.argmax(-1)).sum()),
            tokens=len(expected),
        )

    def _excess(self, actual: Tensor, expected: Tensor, ids: Tensor) -> str | None:
        if not actual.isfinite().all():
            return "the logits are not finite"
        differ = "the logits differ from the trained model's by"
        overall = _relative_difference(actual, expected).item()
        if overall > self._limit.overall and len(expected) >= _FEWEST_TO_AVERAGE:
            return f"{differ} {overall:.2g} of their norm, and {self._limit.overall} is the limit"
        worst, row = _relative_difference(actual, expected, dim=-1).max(0)
        if worst > self._limit.at_a_position:
            position = int(_answered(len(ids))[row])
            return f"{differ} {worst:.2g} at position {position}, and {self._limit.at_a_position} is the limit"
        return None

    @torch.no_grad()
    def _in_pytorch(self, *, over: CausalLM, texts: Sequence[Tensor]) -> list[Tensor]:
        """The trained adapter over a model's base, in float32 as on the device."""
        settings = msgspec.structs.replace(self._trained._settings, dtype="float32")
        adapter = {name: weight.detach().float() for name, weight in self._trained.named_parameters()}
        twin = peft_view.over(settings, over._session.usable_program(), adapter, torch.device("cpu"))
        with _quiet.without_logs(), NoAutocast():
            return [_logits_of(twin, ids) for ids in texts]


def _logits_of(twin: torch.nn.Module, ids: Tensor) -> Tensor:
    answered, cache, rows = _answered(len(ids)), None, []
    for at in torch.arange(len(ids), device="cpu").split(_REFERENCE_TOKENS_AT_ONCE):
        outputs = twin(input_ids=ids[None, at], past_key_values=cache, use_cache=True)
        cache = outputs.past_key_values
        rows.append(outputs.logits[0, torch.isin(at, answered)])
    return torch.cat(rows)


def _lengthened(ids: Tensor, length: int) -> Tensor:
    """Goes on with the same tokens in random order. If they came round again, a wrong window would change little."""
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(ids), (length - len(ids),), generator=generator, device="cpu")
    return torch.cat([ids, ids[picks]])


def _calls(count: int) -> list[Tensor]:
    """The positions of each call."""
    singles = min(_SINGLE_TOKENS, count - 1)
    turn = min(_TURN_TOKENS, (count - singles) // 2)
    sizes = [count - singles - turn, turn, *[1] * singles]
    return list(torch.arange(count, device="cpu").split([size for size in sizes if size]))


def _answered(count: int) -> Tensor:
    """The positions for which those calls return logits."""
    return torch.cat([positions[-MOST_LOGIT_ROWS:] for positions in _calls(count)])


def _relative_difference(actual: Tensor, expected: Tensor, dim: int | None = None) -> Tensor:
    """Without each position's mean. That changes no probability, and is so large in some models that it hides all."""
    actual, expected = (logits - logits.mean(-1, keepdim=True) for logits in (actual, expected))
    size = torch.linalg.vector_norm(expected, dim=dim).clamp(min=torch.finfo(expected.dtype).tiny)
    difference: Tensor = torch.linalg.vector_norm(actual - expected, dim=dim) / size
    return difference
