"""Reads a checkpoint's configuration, and says whether it can be exported. It needs transformers, but not PEFT."""

import functools
import inspect
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers

from executorch_go._errors import Code, Error
from executorch_go._native.messages import ExportBase

_OTHER_TASK = re.compile(r"Classification|QuestionAnswering|MultipleChoice|Reward|ValueHead|DoubleHeads|Retrieval")
# transformers' own, compressed-tensors' older one, and MLX's.
_QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")
_THRESHOLD = re.compile(r"window|chunk|block|position|context|seq|length|span|threshold|floor")


def config_of(base: ExportBase) -> transformers.PreTrainedConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(base.config, encoding="utf-8")
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as failure:
            raise unfit(f"transformers cannot read its config.json: {failure}".replace(folder, base.path)) from failure


def give_name(config: transformers.PreTrainedConfig, name: str) -> None:
    """PEFT saves it as the base's. Some causal models, such as Qwen3.5's, are built of the text's part alone."""
    config.name_or_path = config.get_text_config().name_or_path = name


def thresholds(config: transformers.PreTrainedConfig) -> list[int]:
    """The lengths that a configuration names, such as a sliding window's."""

    def within(name: str, value: object) -> set[int]:
        if isinstance(value, dict):
            return {length for key, each in value.items() for length in within(str(key), each)}
        if isinstance(value, list | tuple):
            return {length for each in value for length in within(name, each)}
        return {value} if type(value) is int and 0 < value < 2**31 and _THRESHOLD.search(name) else set()

    return sorted(within("", config.get_text_config().to_dict()))


def unfit(reason: str) -> Error:
    return Error(reason, Code.NOT_SUPPORTED)


def language_model_kind(config: transformers.PreTrainedConfig) -> Any:
    """transformers lists most models with a vision tower apart, though they are causal language models for text."""
    is_wrapped = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM


def _language_model_class(config: transformers.PreTrainedConfig) -> Any:
    mappings = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    return next((each[type(config)] for each in mappings if type(config) in each), None)


def require_causal_lm(config: transformers.PreTrainedConfig, *, any_head: bool = False) -> None:
    # Encoders such as BERT have a causal variant too, which is not what their checkpoints hold.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    parts = (config, config.get_text_config())
    if _language_model_class(config) is None or any(each.is_encoder_decoder for each in parts) or is_encoder:
        raise unfit(f"it is a model of type {config.model_type!r}, and only causal language models are exported")
    for name in config.architectures or []:
        if _OTHER_TASK.search(name) and not any_head:
            raise of_another_task(f"it is a {name!r}")
    if any(getattr(part, field, None) for part in parts for field in _QUANTIZATION_FIELDS):
        raise already_quantized("its config.json says")


def of_another_task(sign: str) -> Error:
    return unfit(f"{sign}, whose head a language model would drop; only causal language models are exported")


def already_quantized(sign: str) -> Error:
    return unfit(f"its weights are quantized, as {sign}; export the checkpoint that they were made from")


@functools.cache
def reads_token_types(base: ExportBase, *, are_zero: bool) -> bool:
    config = config_of(base)
    forward = _language_model_class(config).forward
    takes_them = "token_type_ids" in inspect.signature(forward).parameters
    # In a model that also takes images, they only mark those.
    marks_no_image = are_zero and config.get_text_config() is not config
    return takes_them and not marks_no_image
