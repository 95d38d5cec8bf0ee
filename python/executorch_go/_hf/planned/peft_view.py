"""Builds the PEFT model of `as_peft`."""

import functools
from collections.abc import Mapping

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from executorch_go import _quiet, _torch_private
from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._files.exports import peft_fields
from executorch_go._files.program import Program
from executorch_go._hf.models import architecture, configs, frozen
from executorch_go._hf.planned.loading import put_on_the_engine
from executorch_go._native.messages import ExportSettings


def over(
    settings: ExportSettings,
    program: Program,
    trained: Mapping[str, Tensor],
    device: torch.device,
    memory_limit: int | None = None,
    *,
    int8: bool = False,
) -> PeftModel:
    # Building draws random numbers, which must not change the run that this may be in the middle of.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), _quiet.without_logs():
        config = configs.config_of(settings.base)
        configs.give_name(config, settings.base.name)
        dtype = tensors.dtype_named(settings.dtype)
        base = architecture.empty_model(config, dtype)
        architecture.set_generation_config(base, settings.base)
        filled = frozen.fill(base, program.entries())
        lora = LoraConfig(task_type="CAUSAL_LM", **peft_fields(settings.lora))
        model = architecture.with_lora(base, lora).eval().to(device)

    adapter = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if adapter != trained.keys():
        differing = min(adapter ^ trained.keys())
        raise Error(f"this transformers or PEFT builds the model otherwise, at {differing!r}", Code.NOT_SUPPORTED)
    for name, parameter in trained.items():
        path, _, attribute = name.rpartition(".")
        getattr(model.get_submodule(path), _torch_private.PARAMETERS)[attribute] = parameter
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.set_adapter = functools.partial(_keeping_trainable, layer, "set_adapter")
            layer.enable_adapters = functools.partial(_keeping_trainable, layer, "enable_adapters")
    model.base_model.add_weighted_adapter = functools.partial(
        _keeping_trainable, model.base_model, "add_weighted_adapter"
    )
    put_on_the_engine(model, filled, memory_limit, int8=int8)
    return model


def _keeping_trainable(module: nn.Module, method: str, *arguments: object, **keywords: object) -> None:
    """PEFT freezes an adapter that it turns off, and these weights are the exported model's too."""
    shared = {each: each.requires_grad for name, each in module.named_parameters() if "default" in name.split(".")}
    getattr(type(module), method)(module, *arguments, **keywords)
    for parameter, is_trainable in shared.items():
        parameter.requires_grad_(is_trainable)
