"""Builds the model that a configuration describes, with no weights yet."""

import functools
import inspect
import re
import tempfile
from pathlib import Path

import torch
import transformers
from accelerate import init_empty_weights
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from executorch_go._errors import Code, Error
from executorch_go._export.options import USUAL_MAX_LENGTH
from executorch_go._native.messages import ExportBase
from executorch_go._text import quoted

_OTHER_TASK = re.compile(r"Classification|QuestionAnswering|MultipleChoice|Reward|ValueHead|DoubleHeads|Retrieval")
# transformers' own, compressed-tensors' older one, and MLX's.
_QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")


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
    for name in config.architectures or []:
        if _OTHER_TASK.search(name):
            raise of_another_task(f"it is a {name!r}")
    parts = (config, config.get_text_config())
    if any(getattr(part, field, None) for part in parts for field in _QUANTIZATION_FIELDS):
        raise already_quantized("its config.json says")


def of_another_task(sign: str) -> Error:
    return unfit(f"{sign}, whose head a language model would drop; only causal language models are exported")


def already_quantized(sign: str) -> Error:
    return unfit(f"its weights are quantized, as {sign}; export the checkpoint that they were made from")


@functools.cache
def reads_token_types(base: ExportBase, *, are_zero: bool) -> bool:
    config = config_of(base)
    forward = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].forward
    takes_them = "token_type_ids" in inspect.signature(forward).parameters
    # In a model that also takes images, they only mark those.
    marks_no_image = are_zero and config.get_text_config() is not config
    return takes_them and not marks_no_image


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


def widen_tables(model: transformers.PreTrainedModel, length: int) -> None:
    """Gives a mask such as GPT-Neo's a spare position, since the tracer tells a slice of it from the whole."""
    if length != getattr(model.config.get_text_config(), "max_position_embeddings", None):
        return
    stored = model.state_dict()
    for name, table in list(model.named_buffers()):
        if name not in stored and table.dim() > 1 and not table.is_floating_point() and table.shape[-1] == length:
            path, _, attribute = name.rpartition(".")
            spare_row = int(table.shape[-2] == length)
            setattr(model.get_submodule(path), attribute, nn.functional.pad(table, (0, 1, 0, spare_row)))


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
    try:
        return get_peft_model(model, config).eval()
    except (ValueError, re.error) as failure:
        raise Error(f"PEFT cannot adapt {config.target_modules!r}: {str(failure)[:300]}; {choices}") from failure
