"""The llama:: operators, which ExecuTorch's LLM exporters use for attention over a cache, composed from ATen.

Each function takes the out variant's arguments. Tensors are [batch, position, head, feature].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _require_room(cache: Tensor, first: int, last: int) -> None:
    length = cache.shape[1]
    if first < 0 or last >= length:
        outside = first if first < 0 else last
        raise IndexError(f"position {outside} is outside the KV cache, whose length is {length}")


def _require_fit(value: Tensor, cache: Tensor) -> None:
    """ATen would broadcast and convert."""
    fits = value.dim() == cache.dim() == 4 and value.shape[0] == cache.shape[0] and value.shape[2:] == cache.shape[2:]
    if not fits or value.dtype is not cache.dtype:
        raise ValueError(f"{value.dtype} {list(value.shape)} does not fit a cache of {cache.dtype} {list(cache.shape)}")


def _update_cache(value: Tensor, cache: Tensor, start: int) -> Tensor:
    """Its result means nothing."""
    _require_fit(value, cache)
    count = value.shape[1]
    _require_room(cache, start, start + count - 1)
    cache.narrow(1, start, count).copy_(value)
    return value.new_zeros(1)


def _update_cache_with_indices(value: Tensor, cache: Tensor, _start: int, positions: Tensor) -> Tensor:
    _require_fit(value, cache)
    if positions.shape != value.shape[:2]:
        raise ValueError(f"it has {list(positions.shape)} positions for {list(value.shape[:2])} tokens")
    for row, row_positions in enumerate(positions.tolist()):
        # Of tokens with one position, as in a ring that one call goes round, the last stays.
        token_at = {position: token for token, position in enumerate(row_positions)}
        _require_room(cache, min(token_at, default=0), max(token_at, default=0))
        cache[row, list(token_at)] = value[row, list(token_at.values())]
    return value.new_zeros(1)


def _visible_length(query: Tensor, keys: Tensor, start: int, mask: Tensor | None, is_causal: bool) -> int:
    """How much of the cache attention reads. With a mask, that is all of it."""
    if mask is None:
        _require_room(keys, start, start + query.shape[1] - 1)
        return start + query.shape[1]
    if is_causal:
        raise ValueError("it has a mask and is causal too")
    if mask.shape != (query.shape[1], keys.shape[1]) or not mask.is_floating_point():
        wanted = f"a number for each of {query.shape[1]} queries and {keys.shape[1]} keys"
        raise ValueError(f"its mask must have {wanted}, but is {mask.dtype} {list(mask.shape)}")
    return keys.shape[1]


def _sdpa(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: int,
    mask: Tensor | None,
    _dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    length = _visible_length(query, keys, start, mask, is_causal)
    count = query.shape[1]
    if mask is not None:
        mask = mask.to(torch.promote_types(query.dtype, torch.float32))
    elif is_causal and start > 0 and count > 1:
        # ATen's own causal mask takes the first query for position 0.
        mask = torch.ones(count, length, dtype=torch.bool, device=query.device).tril(start)
    attended = functional.scaled_dot_product_attention(
        query.transpose(1, 2),
        keys.narrow(1, 0, length).transpose(1, 2),
        values.narrow(1, 0, length).transpose(1, 2),
        attn_mask=mask,
        is_causal=is_causal and start == 0,
        scale=scale,
        enable_gqa=True,
    )
    return attended.transpose(1, 2)


def _sdpa_with_kv_cache(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, start: int, _count: int, *options: Any
) -> Tensor:
    _update_cache(key, keys, start)
    _update_cache(value, values, start)
    return _sdpa(query, keys, values, start, *options)


def _quantized_sdpa(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: int,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    query_zeros: Tensor,
    query_scales: Tensor,
    key_zeros: Tensor,
    key_scales: Tensor,
    value_zeros: Tensor,
    value_scales: Tensor,
    heads_first: bool,
) -> Tensor:
    def arranged(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2) if heads_first else tensor

    def expanded(length: int, *parts: Tensor) -> Tensor:
        levels, zeros, scales = (arranged(part).narrow(1, 0, length) for part in parts)
        return (levels.float() - zeros) * scales.float()

    length = _visible_length(arranged(query), arranged(keys), start, mask, is_causal)
    query = expanded(arranged(query).shape[1], query, query_zeros, query_scales)
    keys = expanded(length, keys, key_zeros, key_scales)
    values = expanded(length, values, value_zeros, value_scales)
    return arranged(_sdpa(query, keys, values, start, mask, dropout, is_causal, scale))


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "llama::custom_quantized_sdpa.out": _quantized_sdpa,
    "llama::custom_sdpa.out": _sdpa,
    "llama::sdpa_with_kv_cache.out": _sdpa_with_kv_cache,
    "llama::update_cache.out": _update_cache,
    "llama::update_cache_with_indices.out": _update_cache_with_indices,
}
# The positions of the caches that some of them write.
WRITES = {
    "llama::sdpa_with_kv_cache.out": (3, 4),
    "llama::update_cache.out": (1,),
    "llama::update_cache_with_indices.out": (1,),
}
