"""Linear attention with a decaying state: the gated delta rule, and without its correction Mamba 2's scan.

For each head, a token decays the state, writes to it and reads it:

    S = exp(log_decay) S
    S = S + key^T rate (value - key S)    The scan has no `key S`.
    result = query S

Tensors are [row, token, head, feature], and queries and keys may have fewer heads. A token of another document than
the one before finds an empty state. Both passes take one chunk of one row at a time, in float32.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# internal/planner/memory has these two numbers too.
_CHUNK = 64
# The backward pass keeps the state before each span, and those within one span.
_SPAN = 16 * _CHUNK
# A decay below this changes no sum, and would lead to subnormal numbers, which are slow.
_LEAST_LOG_DECAY = -40.0


class _Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    rate: Tensor


def _decay(logarithm: Tensor, applies: Tensor) -> Tensor:
    is_zero = ~applies | (logarithm < _LEAST_LOG_DECAY)
    return logarithm.masked_fill(is_zero, 0).exp_().masked_fill_(is_zero, 0)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


class _Chunk:
    """Its tensors are [head, token, feature]. Its tokens' writes are found all at once, by a triangular system."""

    def __init__(self, inputs: _Inputs, documents: Tensor, start: int, state: Tensor, *, corrects: bool) -> None:
        tokens, heads = slice(start, start + _CHUNK), len(state)
        self.query, self.key, self.value, log_decay, self.rate = (_by_head(each[tokens], heads) for each in inputs)
        self.state = state
        self.corrects = corrects

        own, total = documents[tokens, None], log_decay.cumsum(1)
        # What is left at each token of an earlier one's write, and of the state before the chunk.
        self.between = _decay(total - total.mT, (own == own.mT).tril_())
        self.since_start = _decay(total, own == documents[max(start - 1, 0)])
        self.until_end = self.between[:, -1:].mT

        self.target = self.value
        if corrects:
            self.target = self.value - self.since_start * (self.key @ state)
            self.overlap = (self.key @ self.key.mT).mul_(self.between).tril_(-1)
        self.written = self._solve(self.rate * self.target, transposed=False)

    def _solve(self, right: Tensor, *, transposed: bool) -> Tensor:
        if not self.corrects:
            return right
        system = self.rate * self.overlap
        # LAPACK's columns are our rows, so this form needs no copy of the right side.
        solved: Tensor = torch.linalg.solve_triangular(
            system if transposed else system.mT, right.mT, upper=not transposed, left=False, unitriangular=True
        )
        return solved.mT

    def _scores(self) -> Tensor:
        return (self.query @ self.key.mT).mul_(self.between)

    def result(self) -> Tensor:
        return (self.query @ self.state).mul_(self.since_start).baddbmm_(self._scores(), self.written)

    def next_state(self) -> Tensor:
        return (self.state * self.since_start[:, -1:]).baddbmm_((self.key * self.until_end).mT, self.written)

    def gradients(self, of_result: Tensor, of_next_state: Tensor) -> tuple[_Inputs, Tensor]:
        """Those of the inputs, and that of the state. One of a decay is with respect to its logarithm."""
        scores, lasting = self._scores(), self.since_start[:, -1:]
        of_read = of_result * self.since_start
        of_scores = of_result @ self.written.mT
        of_written = (scores.mT @ of_result).baddbmm_(self.key * self.until_end, of_next_state)
        of_query = of_read @ self.state.mT
        of_key = (self.written @ of_next_state.mT).mul_(self.until_end)
        of_state = (of_next_state * lasting).baddbmm_(self.query.mT, of_read)

        of_between = of_scores * scores
        of_between[:, -1:] += _dots(self.key, of_key).mT
        of_since_start = _dots(self.query, of_query)
        of_since_start[:, -1:] += lasting * (self.state * of_next_state).sum((1, 2), keepdim=True)

        of_scores.mul_(self.between)
        of_query.baddbmm_(of_scores, self.key)
        of_key.baddbmm_(of_scores.mT, self.query)

        of_right = self._solve(of_written, transposed=True)
        of_value = of_right * self.rate
        of_rate = _dots(of_right, self.target)
        if self.corrects:
            of_system = (of_right @ self.written.mT).neg_().tril_(-1)
            of_rate += _dots(of_system, self.overlap)
            of_overlap = of_system.mul_(self.rate)
            of_between.addcmul_(of_overlap, self.overlap)
            of_overlap.mul_(self.between)
            of_key.baddbmm_(of_overlap + of_overlap.mT, self.key)

            of_recalled = of_value * self.since_start
            of_key.baddbmm_(of_recalled, self.state.mT, alpha=-1)
            of_state.baddbmm_(self.key.mT, of_recalled, alpha=-1)
            of_since_start += _dots(of_value, self.target - self.value)

        # A token's decay of its own write is 1, and would only add rounding.
        of_between.tril_(-1)
        of_total = of_since_start + of_between.sum(2, keepdim=True) - of_between.sum(1, keepdim=True).mT
        of_log_decay = of_total.flip(1).cumsum(1).flip(1)
        return _Inputs(of_query, of_key, of_value, of_log_decay, of_rate), of_state


def _by_head(tokens: Tensor, heads: int) -> Tensor:
    own = tokens.reshape(*tokens.shape[:2], -1).transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)
    return own if len(own) == heads else own.repeat_interleave(heads // len(own), dim=0)


def _put(target: Tensor, start: int, by_head: Tensor) -> None:
    """The inverse of `_by_head`, for which heads that share a query or a key add up."""
    tokens, heads = target[start : start + _CHUNK], target.shape[1]
    summed = by_head if len(by_head) == heads else by_head.unflatten(0, (heads, -1)).sum(1)
    tokens.copy_(summed.transpose(0, 1).reshape(tokens.shape))


class _Row:
    def __init__(self, batch: _Inputs, documents: Tensor | None, row: int, *, corrects: bool) -> None:
        self._inputs = _Inputs(*(each[row] for each in batch))
        self._length, heads, width = self._inputs.value.shape
        self._corrects = corrects
        self._empty_state = batch.value.new_zeros((heads, batch.key.shape[-1], width), dtype=torch.float32)
        self._documents = batch.value.new_zeros(self._length, dtype=torch.bool) if documents is None else documents[row]

    def _chunk(self, start: int, state: Tensor) -> _Chunk:
        return _Chunk(self._inputs, self._documents, start, state, corrects=self._corrects)

    def _states(self, starts: range, state: Tensor) -> list[tuple[int, Tensor]]:
        """The state at each start, from that at the first."""
        states = [state]
        for start in starts[:-1]:
            for chunk in range(start, start + starts.step, _CHUNK):
                state = self._chunk(chunk, state).next_state()
            states.append(state)
        return list(zip(starts, states, strict=True))

    def forward(self, result: Tensor) -> None:
        state = self._empty_state
        for start in range(0, self._length, _CHUNK):
            chunk = self._chunk(start, state)
            _put(result, start, chunk.result())
            state = chunk.next_state()

    def backward(self, of_result: Tensor, gradients: _Inputs) -> None:
        of_state = self._empty_state
        for first, first_state in reversed(self._states(range(0, self._length, _SPAN), self._empty_state)):
            starts = range(first, min(first + _SPAN, self._length), _CHUNK)
            for start, state in reversed(self._states(starts, first_state)):
                incoming = _by_head(of_result[start : start + _CHUNK], len(state))
                parts, of_state = self._chunk(start, state).gradients(incoming, of_state)
                for gradient, part in zip(gradients, parts, strict=True):
                    _put(gradient, start, part)


def _require_fit(inputs: _Inputs, documents: Tensor | None) -> None:
    """ATen would broadcast."""
    query, key, value, log_decay, rate = (each.shape for each in inputs)
    fits = len(key) == len(value) == 4 and query == key and key[:2] == value[:2] and log_decay == rate == value[:3]
    fits = fits and math.prod(key) > 0 and value[2] % key[2] == 0
    if not fits or (documents is not None and documents.shape != value[:2]):
        raise ValueError(f"the shapes {[list(each.shape) for each in inputs]} are not those of one recurrence")


def forward(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, documents: Tensor | None, corrects: bool
) -> Tensor:
    """`documents` numbers each token's, upwards along a row."""
    inputs = _Inputs(query, key, value, log_decay, rate)
    _require_fit(inputs, documents)
    result = value.new_empty(value.shape)
    for row in range(len(value)):
        _Row(inputs, documents, row, corrects=corrects).forward(result[row])
    return result


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    documents: Tensor | None,
    corrects: bool,
    of_result: Tensor,
) -> tuple[Tensor, ...]:
    inputs = _Inputs(query, key, value, log_decay, rate)
    _require_fit(inputs, documents)
    gradients = tuple(each.new_empty(each.shape) for each in inputs)
    for row in range(len(value)):
        own = _Inputs(*(each[row] for each in gradients))
        _Row(inputs, documents, row, corrects=corrects).backward(of_result[row], own)
    return gradients


OPERATORS: dict[str, Callable[..., Any]] = {
    "executorch_go::recurrence.out": forward,
    "executorch_go::recurrence_backward.out": backward,
}
