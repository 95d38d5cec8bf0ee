"""Write a tiny checkpoint with seeded random weights for any language model that transformers knows.

The configuration is the type's default, shrunk by rules on the names of its fields, with a layer of each kind.
Tokens in range(20, 90) are ordinary words, and 0 is padding.
"""

import copy
import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

Fields = dict[str, Any]

WORDS = 160
HIDDEN = 32
POSITIONS = 256
FIRST_SPECIAL_TOKEN = 100
MOST_PARAMETERS = 2_000_000
SPREAD = 0.2

LAYER_COUNT = r"(num|n|conf_num)_(hidden_|encoder_|decoder_|global_)?layers?|(en|de)coder_layers|depth|num_blocks"
PER_LAYER = r"\w*layer_types|layers_block_type|indexer_types|no_rope_layers|\w+_per_layer|layer_rope_theta|\w+_pattern"
KV_HEADS = r"(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads"
TOKEN = r"(\w+)_token_(?:id|index)"
NOISE = r"\w*(dropout|pdrop|layerdrop|jitter|drop_path)\w*"
DECAY = r"A_log|dt_bias|dt_proj\.bias|dt_proj_bias|time_decay|time_first|recurrent_param"

# For fields with a number by default. The first pattern that matches the whole name decides.
SIZES: dict[str, float] = {
    r"vocab_size|vocab_size_per_layer_input|\w+_vocab_size(?<!type_vocab_size)|\w+_group_vocab": WORDS,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_(source|target)_positions|context_length": POSITIONS,
    r"original_max_position_embeddings": POSITIONS,
    # Widths
    r"hidden_size|d_model|n_embd|(emb|embed|embedding|projection|word_embed_proj)_dim|hidden_size_global": HIDDEN,
    r"(out|projector|backbone)_hidden_size|(vision|projector)_(in|out)put_dim|output_proj_dims|mm_embed_dim": HIDDEN,
    r"\w*embedding_size|\w+_embed_dim|router_hidden_size|prompt_mid_dim|output_channels|dim_model_base": 16,
    r"(moe|shared)_\w*intermediate_size|expert_ffn_hidden_size": 24,
    r"\w*intermediate_size\w*|\w*ffn_dim|ffn_hidden_size|d_inner|dff|dim_ff|feed_forward_size|mlp_dim": 48,
    r"q_lora_rank": 24,
    r"kv_lora_rank": 16,
    r"\w+_(low)?rank|hidden_size_per_layer_input|block_multiple_of": 8,
    # State-space layers and linear attention
    r"mamba_(n|num)_heads": 8,
    r"mamba_head_dim|mamba_d_state|(ssm_)?state_size|linear_(key_)?head_dim": 8,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"n_groups|n_mamba_heads|linear_num_key_heads|o_groups": 2,
    r"linear_value_head_dim": 12,
    r"(mamba_)?chunk_size": 16,
    # Attention
    r"\w*attention_heads|(num|n)_heads?|linear_num_(value_)?heads|index_n_heads": 4,
    r"qk_(rope|nope)_head_dim|d_head|attention_head_size": 8,
    r"(swa_|v_|index_)?head_dim|dim_head|kv_channels|query_pre_attn_scalar": 16,
    r"rotary_dim|index_block_size": 4,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size|local_attention|index_topk": 8,
    r"index_topk_blocks": 2,
    r"rel_extent|floor_scale": 16,
    # Experts
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|zero_expert_num": 2,
    r"n_group|num_expert_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    # The defaults would flatten the logits, or would be 1, which hides a forgotten factor.
    r"logit_scale|residual_multiplier|attention_multiplier": 0.5,
    r"logits_mup_width_multiplier|logits_scaling|embedding_multiplier": 1.5,
    # Towers
    r"num_position_embeddings|num_patches|codebook_size": 16,
    r"patch_size": 4,
    r"image_size|crop_size": 16,
    r"mm_tokens_per_image": 4,
}

LINEAR_THEN_FULL = ["linear_attention", "full_attention"]
SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
# The last two layers take their keys and values from the first two.
SHARED_KV = {"num_hidden_layers": 4, "layer_types": SLIDING_THEN_FULL * 2, "num_kv_shared_layers": 2}
GEMMA4 = {**SHARED_KV, "global_head_dim": 32}


def mrope(*sections: int, **others: Any) -> Fields:
    """The sections have to add up to half of the rotated width."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **others}}


# By the model type of a configuration or of a part of one. These win over the rules.
EXCEPTIONS: dict[str, Fields] = {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": EXPERTS,
    "deepseek_v4": {
        "partial_rotary_factor": 0.5,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    },
    "dots1": EXPERTS,
    "gemma3n_text": {**SHARED_KV, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "glm4v_text": mrope(2, 1, 1),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": LINEAR_THEN_FULL},
    "granitemoeshared": {"shared_intermediate_size": 24},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "head_dim": 8},
    "mimo_v2_flash": {"head_dim": 24},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "qwen2_5_vl_text": mrope(2, 1, 1),
    "qwen2_vl_text": mrope(2, 1, 1),
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def types() -> list[str]:
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def auto_class(model_type: str) -> Any:
    return AutoModelForCausalLM if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForImageTextToText


def config_of(model_type: str) -> PreTrainedConfig:
    return shrunk(CONFIG_MAPPING[model_type](), tokens={"pad": 0, "bos": 1, "eos": 2})


def write(model_type: str, folder: Path) -> Path:
    build = auto_class(model_type).from_config
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # A width that no rule knows could otherwise take all of the memory.
        with torch.device("meta"):
            count = build(config_of(model_type)).num_parameters()
        if count > MOST_PARAMETERS:
            raise ValueError(f"{model_type} still has {count:,} parameters after shrinking")
        model = build(config_of(model_type), dtype=torch.float32)
        randomize(model)
    model.save_pretrained(folder)
    return folder


def shrunk(default: PreTrainedConfig, tokens: dict[str, int]) -> PreTrainedConfig:
    """`tokens` collects the special tokens, so that all parts of a model agree on them."""
    values = vars(default)
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    fields: Fields = {}
    for name, stated in declared.items():
        value = values.get(default.attribute_map.get(name, name))
        token = re.fullmatch(TOKEN, name)
        if isinstance(value, PreTrainedConfig):
            fields[name] = shrunk(value, tokens)
        elif token and value is not None:
            fields[name] = tokens.setdefault(token[1], FIRST_SPECIAL_TOKEN + len(tokens))
        elif re.fullmatch(KV_HEADS, name):
            fields[name] = kv_heads(default, value)
        elif re.fullmatch(NOISE, name) and is_number(value):
            fields[name] = type(value)(0)
        elif is_number(stated) and stated > 0 and (size := size_of(name)):
            fields[name] = size
        elif isinstance(value, (bool, str)) and stated not in (None, "auto"):
            # A wrapper may have chosen other options for its part than the part's own defaults.
            fields[name] = value
    if "is_decoder" in declared and default.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        fields["is_decoder"] = True
    fields |= layers(values, declared)
    fields |= copy.deepcopy(EXCEPTIONS.get(default.model_type, {}))
    return type(default)(**fields)


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def size_of(name: str) -> float | None:
    return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)


def kv_heads(default: PreTrainedConfig, count: int | None) -> int:
    if count == 1:
        return 1
    return 4 if count in (None, getattr(default, "num_attention_heads", None)) else 2


def layers(values: Fields, declared: Fields) -> Fields:
    """The fewest layers that show each entry of each list that has an entry per layer."""
    lists = [name for name in declared if re.fullmatch(PER_LAYER, name) and isinstance(values.get(name), list)]
    kinds = {name: list(dict.fromkeys(values[name])) for name in lists if values[name]}
    count = max([2, *map(len, kinds.values())])
    counts = {name: count for name in declared if re.fullmatch(LAYER_COUNT, name) and is_number(declared[name])}
    return counts | {name: each + each[-1:] * (count - len(each)) for name, each in kinds.items()}


@torch.no_grad()
def randomize(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if re.search(DECAY, name):
            parameter.uniform_(-2.0, 0.0)
        else:
            scatter(parameter)
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        # Routers keep their biases in buffers. Buffers that are not constant are tables, to be left alone.
        if name in saved and buffer.is_floating_point() and ((buffer == 0).all() or (buffer == 1).all()):
            scatter(buffer)


def scatter(tensor: torch.Tensor) -> None:
    """Scales stay around 1, and all else around 0."""
    mean = 1.0 if (tensor == 1).all() else 0.0
    tensor.normal_(mean, SPREAD)
