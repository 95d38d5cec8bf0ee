"""What a decoder's layers keep between calls. All is kept by position, so a call may start at any earlier one."""

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import LinearAttentionLayer, StaticLayer, StaticSlidingWindowLayer
from transformers.integrations.executorch import get_head_shapes

from executorch_go._errors import Code, Error


class _Attention(StaticLayer):  # type: ignore[misc]
    """Keys and values, as transformers' own attention takes them."""

    def __init__(self, shape: tuple[int, ...], length: int) -> None:
        super().__init__(length)
        self.is_initialized = True
        self.device = torch.device("cpu")
        self.state = nn.Module()
        self.state.register_buffer("keys", torch.zeros(shape), persistent=False)
        self.state.register_buffer("values", torch.zeros(shape), persistent=False)

    def seek(self, position: Tensor, start: int) -> None:
        # The tracer swaps the buffers for its own.
        self.keys, self.values = self.state.get_buffer("keys"), self.state.get_buffer("values")
        self.cumulative_length = position.clone()
        self.start = start


class _AttentionInPlace(_Attention):
    """Positions come before heads, as ExecuTorch's attention takes them."""

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        for new, kept in ((keys, self.keys), (values, self.values)):
            torch.ops.llama.update_cache(new.transpose(1, 2).contiguous(), kept, self.start)
        return self.keys, self.values


class _Convolution(LinearAttentionLayer):  # type: ignore[misc]
    """The inputs of a short causal convolution, as in LFM2."""

    def __init__(self, channels: int, length: int) -> None:
        super().__init__()
        self.state = nn.Module()
        self.state.register_buffer("inputs", torch.zeros(1, length, 1, channels), persistent=False)

    def seek(self, position: Tensor, start: int) -> None:
        self.position = position
        self.start = start

    def update_conv_state(self, new: Tensor, *_: object, conv_kernel_size: int, **__: object) -> Tensor:
        """Takes `[1, channels, count]`, and returns it after the inputs that the kernel reaches back to."""
        reached = self.position + torch.arange(1 - conv_kernel_size, 0)
        rows = self.state.get_buffer("inputs").index_select(1, reached.clamp(min=0))
        earlier = torch.where(reached >= 0, rows.squeeze(2).transpose(1, 2), 0.0)
        torch.ops.llama.update_cache(new.transpose(1, 2).unsqueeze(2).contiguous(), self.state.inputs, self.start)
        return torch.cat([earlier, new], dim=-1)


def static_cache(config: transformers.PreTrainedConfig, length: int, *, in_place: bool) -> transformers.StaticCache:
    """Each of its layers has its buffers in the module `state`, and needs `seek` before a call."""
    cache = transformers.StaticCache(config, max_cache_len=length)
    for number, layer in enumerate(cache.layers):
        if type(layer) in (StaticLayer, StaticSlidingWindowLayer):
            heads, size = _heads_of(config, number)
            cache.layers[number] = (
                _AttentionInPlace((1, length, heads, size), length)
                if in_place
                else _Attention((1, heads, length, size), length)
            )
        elif config.layer_types[number] == "conv" and in_place:
            cache.layers[number] = _Convolution(config.hidden_size, length)
        else:
            raise Error(
                f"its {config.layer_types[number]!r} layers keep a state that a shipped program cannot hold",
                Code.NOT_SUPPORTED,
            )
    return cache


def _heads_of(config: transformers.PreTrainedConfig, layer: int) -> tuple[int, int]:
    """How many heads a layer's keys have, and of what size."""
    heads, size = (each[layer] if isinstance(each, list) else each for each in get_head_shapes(config))
    # transformers overlooks that such a Falcon has one.
    is_shared = config.model_type == "falcon" and config.multi_query and not config.new_decoder_architecture
    return 1 if is_shared else heads, size
