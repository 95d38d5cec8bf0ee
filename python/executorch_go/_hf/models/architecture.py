"""Builds the model that a configuration describes, with no weights yet."""

import math
import re

import torch
import transformers
from accelerate import init_empty_weights
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from executorch_go._errors import Error
from executorch_go._hf.models.configs import unfit
from executorch_go._hf.options import MOST_TOKENS
from executorch_go._text import quoted


def empty_model(config: transformers.PreTrainedConfig, dtype: torch.dtype) -> transformers.PreTrainedModel:
    """Its parameters are on the meta device. Its buffers, such as rotary tables, are real."""
    with init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", trust_remote_code=False
        )
    model.tie_weights()
    return model.eval()


def bound_length(model: transformers.PreTrainedModel, asked: int | None) -> int:
    """Returns the most tokens in a row, and takes out of the model what would look at the length during a call."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or math.inf
    computes_positions = any(hasattr(module, "rope_type") for module in model.modules())
    if asked and asked > limit and not computes_positions:
        raise unfit(f"it has positions for {limit} tokens, so --max-length cannot be {asked}")

    length = asked or int(min(limit, MOST_TOKENS))
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind not in ("longrope", "dynamic"):
            continue
        switch = config.rope_parameters["original_max_position_embeddings"] if kind == "longrope" else limit
        if asked and asked > switch:
            raise unfit(f"its rotary tables change beyond {switch} tokens, so --max-length can be at most that")
        length = int(min(length, switch))
        # The tables for short inputs are in place already.
        module.rope_type = "default"
    return length


def outside_the_text_model(model: transformers.PreTrainedModel) -> str | None:
    """A pattern for the layers that text never reaches, such as a vision tower's. None if there are none."""
    if model.config.get_text_config() is model.config:
        return None
    parts = (model.get_decoder(), model.get_output_embeddings())
    paths = [re.escape(name) for name, module in model.named_modules() if any(module is part for part in parts)]
    return rf"(?!({'|'.join(paths)})\b).*"


def with_lora(model: transformers.PreTrainedModel, config: LoraConfig) -> PeftModel:
    """Refuses a target that names nothing, which PEFT would pass over."""
    modules = dict(model.named_modules())
    listed = [] if isinstance(config.target_modules, str) else sorted(config.target_modules)
    unknown = [target for target in listed if not any(f".{name}".endswith(f".{target}") for name in modules)]
    linear = {name.rpartition(".")[2] for name, each in modules.items() if isinstance(each, nn.Linear | Conv1D)}
    choices = f"its linear layers are {quoted(sorted(linear))}"
    if unknown:
        raise Error(f"it has no target modules {quoted(unknown)}; {choices}")
    # PEFT replaces "all-linear" by what it stands for.
    asked = config.target_modules
    try:
        return get_peft_model(model, config).eval()
    except (ValueError, re.error) as failure:
        raise Error(f"PEFT cannot adapt {asked!r}: {str(failure)[:300]}; {choices}") from failure
