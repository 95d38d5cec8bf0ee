"""A small configuration of each architecture that the docs name."""

import torch
import transformers as hf
from checkpoints import TOKENS

# With the default bounds, the logits of so many words are large enough to be tiled.
WORDS = 640
PLAIN = TOKENS | {"vocab_size": WORDS, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
GROUPED = PLAIN | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 2048}
TWO_LAYERS = {"num_hidden_layers": 2}
ALTERNATING = GROUPED | TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
BFLOAT16, FLOAT16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
# Each is in the dtype that it is usually published in.
ARCHITECTURES = {
    "Llama": lambda: hf.LlamaConfig(**GROUPED, **BFLOAT16),
    "Mistral": lambda: hf.MistralConfig(sliding_window=9, **GROUPED, **BFLOAT16),
    "Qwen2": lambda: hf.Qwen2Config(tie_word_embeddings=True, **GROUPED, **BFLOAT16),
    "Qwen3": lambda: hf.Qwen3Config(head_dim=8, **GROUPED, **BFLOAT16),
    "Gemma": lambda: hf.GemmaConfig(head_dim=8, **GROUPED, **BFLOAT16),
    "Gemma 2": lambda: hf.Gemma2Config(head_dim=8, **ALTERNATING, **BFLOAT16),
    "Gemma 3": lambda: hf.Gemma3TextConfig(head_dim=8, **ALTERNATING, **BFLOAT16),
    "Phi": lambda: hf.PhiConfig(**GROUPED, **FLOAT16),
    "phi-3": lambda: hf.Phi3Config(sliding_window=9, original_max_position_embeddings=2048, **GROUPED, **BFLOAT16),
    "GPT-2": lambda: hf.GPT2Config(**PLAIN),
    "GPT-Neo": lambda: hf.GPTNeoConfig(
        num_layers=2, attention_types=[[["global", "local"], 1]], window_size=9, **PLAIN | TWO_LAYERS
    ),
    "GPT-NeoX": lambda: hf.GPTNeoXConfig(intermediate_size=48, **PLAIN, **FLOAT16),
    "GPT-J": lambda: hf.GPTJConfig(rotary_dim=4, **PLAIN, **FLOAT16),
    "GPTBigCode": lambda: hf.GPTBigCodeConfig(**PLAIN),
    "OPT": lambda: hf.OPTConfig(ffn_dim=48, word_embed_proj_dim=32, **PLAIN, **FLOAT16),
    "BLOOM": lambda: hf.BloomConfig(**PLAIN, **FLOAT16),
    "Falcon": lambda: hf.FalconConfig(**PLAIN, **BFLOAT16),
    "OLMo 2": lambda: hf.Olmo2Config(**GROUPED),
    "Granite": lambda: hf.GraniteConfig(attention_multiplier=0.125, logits_scaling=8.0, **GROUPED, **BFLOAT16),
    "LFM2": lambda: hf.Lfm2Config(
        layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False, **GROUPED | TWO_LAYERS, **BFLOAT16
    ),
}
