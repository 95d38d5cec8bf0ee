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

WORDS = 288
HIDDEN = 32
POSITIONS = 256
EXPERT_COUNT = 4
FIRST_SPECIAL_TOKEN = 100
MOST_PARAMETERS = 2_000_000
SPREAD = 0.2

LAYER_COUNT = r"(num|n|conf_num)_(hidden_|encoder_|decoder_|global_)?layers?|(en|de)coder_layers|depth|num_blocks"
PER_LAYER = r"\w*layer_types|layers_block_type|indexer_types|no_rope_layers|\w+_per_layer|layer_rope_theta|\w+_pattern"
KV_HEADS = r"(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads"
TOKEN = r"(\w+)_token_(?:id|index)"
NOISE = r"\w*(dropout|pdrop|layerdrop|jitter|drop_path)\w*"
DECAY = r"A_log|dt_bias|dt_proj\.bias|dt_proj_bias|time_decay|time_first|recurrent_param"

# The default factors would flatten the logits, or would be 1, which hides a forgotten one.
FACTORS = {
    "attention_multiplier": 0.5,
    "embedding_multiplier": 1.5,
    "logit_scale": 0.5,
    "logits_mup_width_multiplier": 1.5,
    "logits_scaling": 1.5,
    "output_multiplier": 0.5,
    "residual_multiplier": 0.5,
}

# The first pattern that matches the whole name of a field decides.
LIMITS = {
    r"vocab_size|vocab_size_per_layer_input|\w+_vocab_size|\w+_group_vocab": WORDS,
    r"\w*max_position_embeddings|n_positions|n_ctx|max_seq_len|max_\w+_positions|context_length": POSITIONS,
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
    r"index_topk_blocks|index_kpool|index_num_(heads|local_tokens|sink_tokens)|index_compression": 2,
    r"rel_extent|floor_scale|index_pool_size": 16,
    # Experts
    r"(num|n|moe_num)_(local_|routed_)?experts": EXPERT_COUNT,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|zero_expert_num": 2,
    r"n_group|num_expert_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    # Towers
    r"num_position_embeddings|num_patches|codebook_size|num_embeddings": 16,
    r"patch_size|mm_tokens_per_image": 4,
    r"(max_)?image_size|crop_size": 16,
    r"(base|latent)_channels|(nemo_conv|ext_pw_out|depthwise_separable_out)_channels?|downsample_hidden_size": HIDDEN,
}

SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
EXPERTS = {"n_routed_experts": EXPERT_COUNT, "num_experts_per_tok": 2, "n_shared_experts": 1}
# The last two layers take their keys and values from the first two.
SHARED_KV = {"num_hidden_layers": 4, "layer_types": SLIDING_THEN_FULL * 2, "num_kv_shared_layers": 2}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": EXPERT_COUNT,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
GEMMA4 = {**SHARED_KV, "global_head_dim": 32}


def mrope(*sections: int, **others: Any) -> Fields:
    """The sections have to add up to half of the rotated width."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **others}}


# By the model type of a configuration or of a part of one. These win over the rules.
EXCEPTIONS: dict[str, Fields] = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": WORDS - 1}},
    "chameleon_vqgan": {"channel_multiplier": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": mrope(1, 1, 2)["rope_parameters"]}},
    "cosmos3_edge_text": mrope(4, 2, 2),
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_v2": {**EXPERTS, "first_k_dense_replace": 1},
    "deepseek_v4": {"partial_rotary_factor": 0.5, "compress_rate_hca": 16},
    "dots1": {**EXPERTS, "first_k_dense_replace": 1},
    "ernie4_5_vl_moe_text": mrope(1, 1, 2),
    "gemma3n_text": {**SHARED_KV, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    # Some of its checkpoints have experts, and some have none, like gemma4_text here.
    "gemma4": {"text_config": GEMMA4_EXPERTS},
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "glm4v_moe_text": {**mrope(2, 1, 1, partial_rotary_factor=0.5), "head_dim": 16},
    "glm4v_text": mrope(2, 1, 1),
    "glm_ocr_text": mrope(2, 1, 1),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "granitemoeshared": {"shared_intermediate_size": 24},
    "helium": {"head_dim": 8},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": EXPERT_COUNT, "moe_topk": 2},
    "hunyuan_vl_text": {**mrope(2, 2, 2, 2), "head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "laguna": {"layer_types": SLIDING_THEN_FULL},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "num_layers": 1},
    "mamba2": {"num_heads": 8, "head_dim": 8},
    "mellum": {"layer_types": SLIDING_THEN_FULL},
    "mimo_v2_flash": {"head_dim": 24},
    "ministral": {"head_dim": 16, "layer_types": SLIDING_THEN_FULL},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "ovis2": {"visual_indicator_token_ids": list(range(WORDS - 5, WORDS))},
    "paddleocr_vl_text": mrope(4, 2, 2),
    "qwen2_5_vl_text": mrope(2, 1, 1),
    "qwen2_vl_text": mrope(2, 1, 1),
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    # Without a seed, its hashes differ from call to call.
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"], "hash_seed": 0},
    "xlm": {"causal": True, "pad_index": 0},
    "xmod": {"default_language": "en_XX"},
    # Its hybrid layers share weights, which takes two of them.
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}


def types() -> list[str]:
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def auto_class(model_type: str) -> Any:
    return AutoModelForCausalLM if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForImageTextToText


def config_of(model_type: str) -> PreTrainedConfig:
    return shrunk(CONFIG_MAPPING[model_type](), tokens={"pad": 0, "bos": 1, "eos": 2}, wanted={})


def write(model_type: str, folder: Path) -> Path:
    # As in published checkpoints, the towers are saved even where the causal class will leave them out.
    # Emu3's causal class cannot find its weights in such a checkpoint.
    has_towers = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and model_type != "emu3"
    build = (AutoModelForImageTextToText if has_towers else AutoModelForCausalLM).from_config
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # A width that no rule knows could otherwise take all of the memory.
        with torch.device("meta"):
            count = build(config_of(model_type)).num_parameters()
        if count > MOST_PARAMETERS:
            raise ValueError(f"{model_type} still has {count:,} parameters after shrinking")
        model = build(config_of(model_type), dtype=torch.float32)
        randomize(model)
    # ShieldGemma 2 would be saved under old names that its loading does not convert back.
    model.save_pretrained(folder, save_original_format=model_type != "shieldgemma2")
    if model_type == "emu3":
        # The model saved only the text part, which no auto class knows.
        config_of(model_type).save_pretrained(folder)
    return folder


def shrunk(default: PreTrainedConfig, tokens: dict[str, int], wanted: Fields) -> PreTrainedConfig:
    """`tokens` collects the special tokens, so that all parts of a model agree on them."""
    wanted = copy.deepcopy(EXCEPTIONS.get(default.model_type, {}) | wanted)
    values = vars(default)
    declared: Fields = {field.name: field.default for field in dataclasses.fields(default)}
    fields: Fields = {}
    for name, stated in declared.items():
        value = values.get(default.attribute_map.get(name, name))
        token = re.fullmatch(TOKEN, name)
        if isinstance(value, PreTrainedConfig):
            fields[name] = shrunk(value, tokens, wanted.pop(name, {}))
        elif token and value is not None:
            fields[name] = tokens.setdefault(token[1], FIRST_SPECIAL_TOKEN + len(tokens))
        elif re.fullmatch(KV_HEADS, name):
            fields[name] = kv_heads(value, values.get("num_attention_heads", values.get("n_heads")))
        elif re.fullmatch(NOISE, name) and is_number(value):
            fields[name] = type(value)(0)
        elif name in FACTORS and is_number(value):
            fields[name] = FACTORS[name]
        elif stated in (None, "auto"):
            # The configuration derives it from the other fields.
            continue
        elif is_number(stated) and value is not None and (limit := limit_of(name)):
            fields[name] = min(stated, limit)
        elif name in values and isinstance(value, bool | str | None):
            # A wrapper may have chosen other options for its part than the part's own defaults.
            fields[name] = value
    if "is_decoder" in declared and default.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        fields["is_decoder"] = True
    return type(default)(**fields | layers(values, declared) | wanted)


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def limit_of(name: str) -> int | None:
    return next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name)), None)


def kv_heads(count: int | None, query_heads: int | None) -> int:
    if count == 1:
        return 1
    return 4 if count in (None, query_heads) else 2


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
        elif name.endswith("tid2eid"):
            # DeepSeek V4's table of the experts for each token.
            buffer.copy_(torch.rand(len(buffer), EXPERT_COUNT).topk(buffer.shape[1]).indices)


def scatter(tensor: torch.Tensor) -> None:
    """Scales stay around 1, and all else around 0."""
    mean = 1.0 if (tensor == 1).all() else 0.0
    tensor.normal_(mean, SPREAD)
