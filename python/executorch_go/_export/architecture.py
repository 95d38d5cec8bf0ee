"""Builds the model that a configuration describes, with no weights yet."""

import re
import tempfile
from pathlib import Path

import torch
import transformers
from accelerate import init_empty_weights
from peft import LoraConfig, PeftModel, get_peft_model
from transformers.pytorch_utils import Conv1D

from executorch_go._errors import Code, Error
from executorch_go._export.options import USUAL_MAX_LENGTH
from executorch_go._native.messages import ExportBase
from executorch_go._text import quoted


def config_of(base: ExportBase) -> transformers.PreTrainedConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(base.config, encoding="utf-8")
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as failure:
            raise unfit(f"transformers cannot read its config.json: {failure}".replace(folder, base.path)) from failure


def unfit(reason: str) -> Error:
    return Error(reason, Code.NOT_SUPPORTED)


def require_causal_lm(config: transformers.PreTrainedConfig) -> None:
    # Encoders such as BERT have a causal variant too, which is not what their checkpoints hold.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or is_encoder:
        raise unfit(f"it is a model of type {config.model_type!r}, and only causal language models are exported")
    if getattr(config, "quantization_config", None):
        raise unfit("its weights are quantized; export the checkpoint that they were made from")


def empty_model(
    config: transformers.PreTrainedConfig, dtype: torch.dtype, attention: str | None
) -> transformers.PreTrainedModel:
    """Its parameters are on the meta device. Its buffers, such as rotary tables, are real."""
    with init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
        )
    model.tie_weights()
    return model.eval()


def bound_length(model: transformers.PreTrainedModel, asked: int | None) -> int:
    """Returns the most tokens in a row, and takes out of the model what would look at the length during a call."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    trained_for = limit or USUAL_MAX_LENGTH
    length = asked or min(trained_for, USUAL_MAX_LENGTH)
    computes_positions = any(hasattr(module, "rope_type") for module in model.modules())
    if limit and length > limit and not computes_positions:
        raise unfit(f"it has positions for {trained_for} tokens, so --max-length cannot be {length}")

    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind not in ("longrope", "dynamic"):
            continue
        switch = config.rope_parameters["original_max_position_embeddings"] if kind == "longrope" else trained_for
        if length > switch:
            raise unfit(f"its rotary tables change beyond {switch} tokens, so --max-length can be at most that")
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
    linear = {name.rpartition(".")[2] for name, each in modules.items() if isinstance(each, torch.nn.Linear | Conv1D)}
    choices = f"its linear layers are {quoted(sorted(linear))}"
    if unknown:
        raise Error(f"it has no target modules {quoted(unknown)}; {choices}")
    try:
        return get_peft_model(model, config).eval()
    except (ValueError, re.error) as failure:
        raise Error(f"PEFT cannot adapt {config.target_modules!r}: {str(failure)[:300]}; {choices}") from failure
