"""Checks a language model's tokens and positions, where its program would fail obscurely, crash or go on."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go._errors import Error
from executorch_go._files.program import Program
from executorch_go._native.messages import Method


def _starts(method: Method, inputs: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """Where a call begins to write each cache, and how long that is."""
    for cache in method.caches:
        given = inputs[cache.input]
        if isinstance(given, Tensor) and given.numel() and not given.is_meta:
            yield int(given.flatten()[0]), cache.length


def require_room(method: Method, inputs: Sequence[Any], where: str) -> None:
    """ExecuTorch's own kernels would write before the cache for a negative position."""
    for start, length in _starts(method, inputs):
        if not 0 <= start < length:
            raise Error(f"{where}: position {start} is outside the KV cache, whose length is {length}")


def explained(failure: Error, method: Method, inputs: Sequence[Any]) -> Error | None:
    """A better error, if the tokens of a failed call ran past the end. Those are dimension 1 of an input."""
    count = max((given.shape[1] for given in inputs if isinstance(given, Tensor) and given.dim() > 1), default=0)
    for start, length in _starts(method, inputs):
        if start + count > length:
            cause = f"{count} tokens from position {start} do not fit the KV cache, whose length is {length}"
            return Error(f"{cause}: {failure}", failure.code)
    return None


def require_safe_for_runtime(program: Program, method: Method, inputs: Sequence[Any]) -> None:
    """What else ExecuTorch's kernels take on trust."""
    where = program.where(method)
    for lookup in method.lookups:
        ids = inputs[lookup.input]
        outside = ids[(ids < 0) | (ids >= lookup.rows)]
        if outside.numel():
            raise Error(
                f"{where}: input {lookup.input} has the id {int(outside[0])}, but its table has {lookup.rows} rows"
            )
    if program.constant("use_kv_cache") and _has_a_position_for_each_token(method):
        tokens, positions = inputs
        _require_matching_positions(tokens, positions, program.constant("get_max_context_len"), where)


def _has_a_position_for_each_token(method: Method) -> bool:
    """That is how transformers' programs are called. Those of export_llm take only the first."""
    ranks = [len(each.layout.sizes) for each in method.inputs if each.layout and each.layout.dtype == "int64"]
    return len(method.inputs) == 2 and ranks == [2, 1] and method.inputs[1].dynamic


def _require_matching_positions(tokens: Tensor, positions: Tensor, length: object, where: str) -> None:
    count = tokens.shape[1]
    if not tokens.numel() or len(positions) != count:
        given = f"tokens of shape {list(tokens.shape)} and {len(positions)} positions"
        raise Error(f"{where} needs at least one token, and a position for each, but got {given}")
    if not isinstance(length, int):
        return
    start = int(positions[0])
    if not torch.equal(positions, torch.arange(count, device=positions.device) + start):
        raise Error(f"{where} needs consecutive positions, but got {positions[:8].tolist()}")
    if start < 0 or start + count > length:
        raise Error(f"{where}: {count} tokens from position {start} do not fit the KV cache, whose length is {length}")
