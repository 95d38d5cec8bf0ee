"""A checkpoint's model with new LoRA weights, ready to be traced."""

import contextlib
import dataclasses
from collections.abc import Iterator

import msgspec
import torch
import transformers
from peft import LoraConfig, PeftModel
from torch import Tensor

from executorch_go import _quiet
from executorch_go._errors import BadTypeError, Code, Error
from executorch_go._files import datamap, tensors
from executorch_go._files.source import Source
from executorch_go._hf.models import architecture, configs, frozen
from executorch_go._hf.models.checkpoint import Checkpoint
from executorch_go._hf.options import DTYPES, Options
from executorch_go._native.messages import ExportBase, ExportLoRA
from executorch_go._text import summary_of


@dataclasses.dataclass(frozen=True)
class Adapted:
    base: ExportBase
    model: PeftModel
    # The key of each tensor of the checkpoint.
    frozen: dict[Tensor, str]
    sources: list[Source]
    dtype: str
    max_length: int
    lora: ExportLoRA


@contextlib.contextmanager
def explaining_failures(name: str, verb: str = "export") -> Iterator[None]:
    try:
        yield
    except BadTypeError:
        raise
    except Error as failure:
        raise Error(f"cannot {verb} {name!r}: {failure}", failure.code) from failure.__cause__
    except Exception as failure:
        raise Error(f"cannot {verb} {name!r}: {summary_of(failure)}", Code.NOT_SUPPORTED) from failure


def adapt(checkpoint: Checkpoint, options: Options) -> Adapted:
    described = checkpoint.describe()
    config = configs.config_of(described)
    described = msgspec.structs.replace(described, saved_config=config.to_json_string())
    configs.require_causal_lm(config)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        if checkpoint.is_from_hub:
            # A wrong option is better refused before the download.
            _with_lora(_bounded_model(config, "float32", options)[0], options)
        sources = checkpoint.open_weights()
        entries = datamap.read_entries(sources)
        frozen.require_plain_weights(entries)
        dtype = options.dtype or frozen.main_dtype(entries)
        if dtype not in DTYPES:
            raise configs.unfit(f"its weights are {dtype}; choose a --dtype to compute in")
        base, max_length = _bounded_model(config, dtype, options)
        filled = frozen.fill(base, entries)
        frozen.require_no_other_head(base, entries)
        model = _with_lora(base, options)

    applied = model.peft_config["default"]
    needs_full_names = isinstance(applied.target_modules, str) or applied.exclude_modules
    lora = ExportLoRA(
        r=options.rank,
        lora_alpha=options.alpha,
        lora_dropout=options.dropout,
        target_modules=sorted(model.base_model.targeted_module_names if needs_full_names else applied.target_modules),
        fan_in_fan_out=applied.fan_in_fan_out,
        target_parameters=tuple(sorted(applied.target_parameters or ())),
        rank_pattern=applied.rank_pattern,
        alpha_pattern=applied.alpha_pattern,
    )
    return Adapted(
        base=described, model=model, frozen=filled, sources=sources, dtype=dtype, max_length=max_length, lora=lora
    )


def _bounded_model(
    config: transformers.PreTrainedConfig, dtype: str, options: Options
) -> tuple[transformers.PreTrainedModel, int]:
    with _quiet.without_logs():
        # Fused attention has no backward pass that ExecuTorch can hold.
        model = architecture.empty_model(config, tensors.dtype_named(dtype))
    max_length = architecture.longest_row(model, options.max_length)
    architecture.fix_rotary_tables(model)
    return model, max_length


def _with_lora(model: transformers.PreTrainedModel, options: Options) -> PeftModel:
    config = LoraConfig(
        r=options.rank,
        lora_alpha=options.alpha,
        lora_dropout=options.dropout,
        target_modules=options.target_modules,
        exclude_modules=architecture.outside_the_text_model(model),
    )
    torch.default_generator.manual_seed(options.seed)
    with _quiet.without_logs():
        return architecture.with_lora(model, config).eval()
