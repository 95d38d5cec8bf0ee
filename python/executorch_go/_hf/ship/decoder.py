"""The module that a device calls: some tokens and their positions in, logits out, and a KV cache between calls."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from peft import PeftModel
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention

from executorch_go._errors import Code, Error
from executorch_go._hf.models import architecture
from executorch_go._hf.ship.cache import static_cache
from executorch_go._hf.ship.design import MOST_LOGIT_ROWS

_ATTENTION = "executorch_go"
# The models that tell their attention function of a window. Others keep it in the mask, which ours does not get.
_STATE_THEIR_WINDOW = {"gemma3_text", "mistral", "phi3", "qwen2", "qwen3"}


class Decoder(nn.Module):
    """Uses transformers' own attention."""

    updates_in_place = False

    def __init__(self, adapted: PeftModel, length: int) -> None:
        super().__init__()
        # Under this name, the adapter's weights have the names that they have in training.
        self.base_model = adapted.base_model
        self._config = adapted.config.get_text_config()
        self._length = length
        # ALiBi's biases get their length from the mask.
        self._has_alibi = self._config.model_type == "bloom" or getattr(self._config, "alibi", False)
        self._start = 0
        self._positions = torch.arange(0)
        self._cache = static_cache(self._config, length, in_place=self.updates_in_place)
        self.cache = nn.ModuleList(layer.state for layer in self._cache.layers)
        for module in adapted.modules():
            if isinstance(module, GPTNeoSelfAttention) and module.attention_type == "local":
                self._move_window_to_mask(module)

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Any:
        for layer in self._cache.layers:
            layer.seek(cache_position[0], self._start)
        count = input_ids.shape[1]
        kept = torch.arange(torch.sym_min(count, MOST_LOGIT_ROWS))
        last_rows = kept + (count - kept.shape[0])
        with _holding(self, "_positions", cache_position):
            return self.base_model(
                input_ids=input_ids,
                attention_mask=torch.ones(1, self._length, dtype=torch.long) if self._has_alibi else None,
                past_key_values=self._cache,
                use_cache=True,
                logits_to_keep=last_rows if self._length > MOST_LOGIT_ROWS else 0,
            ).logits

    def _move_window_to_mask(self, attention: nn.Module) -> None:
        """GPT-Neo places its window as if the tokens were the last in the cache."""

        def with_window(_: nn.Module, arguments: object, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return arguments, keywords | {"attention_mask": self._window_mask(self._config.window_size)}

        attention.bias = torch.ones(1, 1, self._length, self._length, dtype=torch.bool)
        attention.register_forward_pre_hook(with_window, with_kwargs=True)

    def _window_mask(self, window: int) -> Tensor:
        queries = self._positions.unsqueeze(1)
        keys = torch.arange(self._length)
        return torch.where((keys <= queries) & (keys > queries - window), 0.0, -math.inf)


class FusedDecoder(Decoder):
    """Uses ExecuTorch's operators for attention. With transformers' own, each token would copy the whole cache."""

    updates_in_place = True

    @staticmethod
    def suits(model: transformers.PreTrainedModel, length: int) -> bool:
        config = model.config.get_text_config()
        windows = [getattr(config, name, None) or length for name in ("sliding_window", "attention_chunk_size")]
        if min(windows) < length and config.model_type not in _STATE_THEIR_WINDOW:
            return False
        return architecture.takes_fused_attention(model)

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Any:
        self._start = cache_position[0].item()  # type: ignore[assignment]
        torch._check(self._start >= 0)
        with self._own_attention():
            return super().forward(input_ids, cache_position)

    @contextlib.contextmanager
    def _own_attention(self) -> Iterator[None]:
        ALL_ATTENTION_FUNCTIONS[_ATTENTION] = self._attend
        try:
            with _holding(self._config, "_attn_implementation", _ATTENTION):
                yield
        finally:
            del ALL_ATTENTION_FUNCTIONS[_ATTENTION]

    def _attend(
        self,
        _: nn.Module,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        **_others: object,
    ) -> tuple[Tensor, None]:
        if attention_mask is not None:
            raise Error("its attention has a mask of its own making", Code.NOT_SUPPORTED)
        query = query.transpose(1, 2).contiguous()
        slides = sliding_window is not None and sliding_window < self._length
        mask = self._window_mask(sliding_window) if sliding_window and slides else None
        return torch.ops.llama.custom_sdpa(query, keys, values, self._start, mask, 0.0, not slides, scaling), None


@contextlib.contextmanager
def _holding(owner: object, name: str, value: object) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)
