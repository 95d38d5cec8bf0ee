"""Builds the model that a configuration describes, with no weights yet."""

import contextlib
import copy
import json
import math
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from peft import PeftConfig, PeftModel, get_peft_model
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from executorch_go._errors import Error
from executorch_go._hf.models import experts, recurrences
from executorch_go._hf.models.configs import language_model_kind, unfit
from executorch_go._hf.options import MOST_TOKENS
from executorch_go._native.messages import ExportBase
from executorch_go._text import quoted


def empty_model(
    config: transformers.PreTrainedConfig, dtype: torch.dtype, kind: Any = None
) -> transformers.PreTrainedModel:
    """Its parameters are on the meta device. Its buffers, such as rotary tables, are real."""
    kind = kind or language_model_kind(config)
    with init_empty_weights(include_buffers=False):
        model = kind.from_config(config, dtype=dtype, attn_implementation="eager", trust_remote_code=False)
    model.tie_weights()
    offer_substitutes(model)
    return model.eval()


def offer_substitutes(model: nn.Module) -> None:
    experts.offer(model)
    recurrences.offer(model)


def longest_row(model: transformers.PreTrainedModel, asked: int | None = None) -> int:
    """The most tokens that a graph of the model takes."""
    config = model.config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    limit = stated if stated > 0 else math.inf
    computes_positions = any(hasattr(module, "rope_type") for module in model.modules())
    if asked and asked > limit and not computes_positions:
        raise unfit(f"it has positions for {limit} tokens, so --max-length cannot be {asked}")

    length = asked or min(limit, MOST_TOKENS)
    for module in _changing_rotaries(model):
        switch = config.rope_parameters["original_max_position_embeddings"] if module.rope_type == "longrope" else limit
        if asked and asked > switch:
            raise unfit(f"its rotary tables change beyond {switch} tokens, so --max-length can be at most that")
        length = min(length, switch)
    return int(length)


def fix_rotary_tables(model: nn.Module, assign: Callable[[object, str, object], object] = setattr) -> None:
    """Keeps to the tables for short rows, where the model would look at the positions to choose."""
    for module in _changing_rotaries(model):
        assign(module, "rope_type", "default")
        assign(module, "inv_freq", module.original_inv_freq)


def _changing_rotaries(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "rope_type", None) in ("longrope", "dynamic")]


def takes_fused_attention(model: transformers.PreTrainedModel) -> bool:
    """Soft caps and sinks change the scores, which torch's and ExecuTorch's operators for attention cannot do."""
    changes_scores = any(
        getattr(module, name, None) is not None
        for module in model.modules()
        for name in ("attn_logit_softcapping", "sinks")
    )
    return model.is_backend_compatible() and model._supports_sdpa and not changes_scores


def outside_the_text_model(model: transformers.PreTrainedModel) -> str | None:
    """A pattern for the layers that text never reaches, such as a vision tower's. None if there are none."""
    if model.config.get_text_config() is model.config:
        return None
    parts = (model.get_decoder(), model.get_output_embeddings())
    paths = [re.escape(name) for name, module in model.named_modules() if any(module is part for part in parts)]
    return rf"(?!({'|'.join(paths)})\b).*"


def set_generation_config(model: transformers.PreTrainedModel, base: ExportBase) -> None:
    if base.generation_config and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_dict(json.loads(base.generation_config))


def with_lora(model: transformers.PreTrainedModel, config: PeftConfig, *, as_peft_does: bool = False) -> PeftModel:
    """PEFT passes over a target that names nothing, so that one list serves several models. An export refuses it."""
    modules = dict(model.named_modules())
    asked = getattr(config, "target_modules", None)
    listed = [] if isinstance(asked, str) or as_peft_does else _modules_among_targets(model, config)
    unknown = [target for target in listed if not any(f".{name}".endswith(f".{target}") for name in modules)]
    linear = {name.rpartition(".")[2] for name, each in modules.items() if isinstance(each, nn.Linear | Conv1D)}
    choices = f"its linear layers are {quoted(sorted(linear))}"
    if unknown:
        raise Error(f"it has no target modules {quoted(unknown)}; {choices}")
    try:
        return get_peft_model(model, config)
    except (ValueError, re.error) as failure:
        raise Error(f"PEFT cannot adapt {asked!r}: {str(failure)[:300]}; {choices}") from failure


def _modules_among_targets(model: transformers.PreTrainedModel, config: Any) -> list[str]:
    """PEFT takes some names, such as gate_proj, for the weights of experts."""
    converted = copy.deepcopy(config)
    with contextlib.suppress(ValueError):
        convert_peft_config_for_transformers(converted, model, None)
        return sorted(converted.target_modules or [])
    # PEFT is about to say what is wrong.
    return []
