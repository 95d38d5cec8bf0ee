"""The module that a device calls: some tokens and their positions in, logits out, and a KV cache between calls."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from peft import PeftModel
from torch import Tensor, nn
from transformers.cache_utils import StaticLayer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from executorch_go._errors import Code, Error

_ATTENTION = "executorch_go"
# The models that tell their attention function of a window. Others keep it in the mask, which ours does not get.
_STATE_THEIR_WINDOW = {"gemma3_text", "mistral", "phi3", "qwen2", "qwen3"}


class Decoder(TorchExportableModuleWithStaticCache):  # type: ignore[misc]
    """transformers' own wrapper. It gives the adapter's weights the names that they have in training."""

    def __init__(self, adapted: PeftModel, length: int) -> None:
        adapted.get_base_model().generation_config = transformers.GenerationConfig(
            use_cache=True, cache_implementation="static"
        )
        super().__init__(adapted.base_model, batch_size=1, max_cache_len=length)
        self.base_model = self._modules.pop("model")
        # The wrapper still finds it under the old name, and the tracer does not.
        object.__setattr__(self, "model", self.base_model)

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Any:
        # The tracer swaps the buffers for its own, and would take the layers' tensors for constants.
        for number, layer in enumerate(self.static_cache.layers):
            layer.keys = self.get_buffer(f"key_cache_{number}")
            layer.values = self.get_buffer(f"value_cache_{number}")
            layer.cumulative_length = self.get_buffer(f"cumulative_length_{number}")
        return super().forward(input_ids=input_ids, cache_position=cache_position)


class FusedDecoder(Decoder):
    """Uses ExecuTorch's operators for attention. With transformers' own, each token would copy the whole cache."""

    def __init__(self, adapted: PeftModel, length: int) -> None:
        super().__init__(adapted, length)
        self._length = length
        self.start = 0
        for number, plain in enumerate(self.static_cache.layers):
            layer = self.static_cache.layers[number] = _LayerInPlace(plain, self)
            setattr(self, f"key_cache_{number}", layer.keys)
            setattr(self, f"value_cache_{number}", layer.values)

    @staticmethod
    def suits(model: transformers.PreTrainedModel, length: int) -> bool:
        """Soft caps and sinks change the scores, which those operators cannot do."""
        config = model.config.get_text_config()
        windows = [getattr(config, name, None) or length for name in ("sliding_window", "attention_chunk_size")]
        if min(windows) < length and config.model_type not in _STATE_THEIR_WINDOW:
            return False
        changes_scores = any(
            getattr(module, name, None) is not None
            for module in model.modules()
            for name in ("attn_logit_softcapping", "sinks")
        )
        return model.is_backend_compatible() and model._supports_sdpa and not changes_scores

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Any:
        self.start = cache_position[0].item()  # type: ignore[assignment]
        torch._check(self.start >= 0)
        with self._own_attention():
            return super().forward(input_ids, cache_position)

    @contextlib.contextmanager
    def _own_attention(self) -> Iterator[None]:
        config = self.model.config.get_text_config()
        usual = config._attn_implementation
        ALL_ATTENTION_FUNCTIONS[_ATTENTION] = self._attend
        config._attn_implementation = _ATTENTION
        try:
            yield
        finally:
            config._attn_implementation = usual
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
        mask = self._window_mask(query.shape[1], sliding_window) if sliding_window and slides else None
        return torch.ops.llama.custom_sdpa(query, keys, values, self.start, mask, 0.0, not slides, scaling), None

    def _window_mask(self, count: int, window: int) -> Tensor:
        behind = (torch.arange(count) + self.start).unsqueeze(1) - torch.arange(self._length)
        return torch.where((behind >= 0) & (behind < window), 0.0, -math.inf)


class _LayerInPlace(StaticLayer):  # type: ignore[misc]
    """Its cache has positions before heads, which only `FusedDecoder` attends to."""

    def __init__(self, plain: StaticLayer, decoder: FusedDecoder) -> None:
        self.__dict__ = dict(vars(plain))
        self.keys, self.values = (each.new_zeros(each.transpose(1, 2).shape) for each in (plain.keys, plain.values))
        self._decoder = decoder

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        for new, cache in ((keys, self.keys), (values, self.values)):
            torch.ops.llama.update_cache(new.transpose(1, 2).contiguous(), cache, self._decoder.start)
        return self.keys, self.values
