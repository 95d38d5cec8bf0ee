"""Builds the PEFT model of `as_peft`."""

import functools
import json
from collections.abc import Callable, Mapping

import msgspec
import torch
import transformers
from peft import LoraConfig, PeftModel
from torch import Tensor, nn

from executorch_go._errors import Code, Error
from executorch_go._export import architecture, frozen, screen
from executorch_go._files import tensors
from executorch_go._files.program import Program
from executorch_go._native.messages import ExportSettings

# A part of a weight this large is still in cache when it has been converted.
_ELEMENTS_AT_ONCE = 2**19


def over(settings: ExportSettings, program: Program, trained: Mapping[str, Tensor], device: torch.device) -> PeftModel:
    # Building draws random numbers, which must not change the run that this may be in the middle of.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), screen.without_logs():
        config = architecture.config_of(settings.base)
        config.name_or_path = settings.base.name
        base = architecture.empty_model(config, tensors.dtype_named(settings.dtype), attention=None)
        if settings.base.generation_config:
            base.generation_config = transformers.GenerationConfig.from_dict(
                json.loads(settings.base.generation_config)
            )
        _convert_during_calls(base, frozen.fill(base, program.entries()))
        lora = LoraConfig(task_type="CAUSAL_LM", **msgspec.structs.asdict(settings.lora))
        model = architecture.with_lora(base, lora).to(device)

    adapter = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if adapter != trained.keys():
        differing = min(adapter ^ trained.keys())
        raise Error(f"this transformers or PEFT builds the model otherwise, at {differing!r}", Code.NOT_SUPPORTED)
    for name, parameter in trained.items():
        path, _, attribute = name.rpartition(".")
        model.get_submodule(path)._parameters[attribute] = parameter
    return model


def _convert_during_calls(model: nn.Module, filled: Mapping[Tensor, frozen.Frozen]) -> None:
    """A module whose weights are stored in another dtype has converted ones only while it runs."""
    for module in model.modules():
        dtypes = {
            name: filled[tensor].dtype
            for name, tensor in frozen.named_tensors(module, recurse=False)
            if tensor in filled and filled[tensor].dtype != tensor.dtype
        }
        if dtypes:
            module.forward = _converting_forward(module, dtypes)


def _converting_forward(module: nn.Module, dtypes: Mapping[str, torch.dtype]) -> Callable[..., object]:
    if type(module) is nn.Embedding:
        return functools.partial(_converted_rows, module, dtypes["weight"])
    if type(module) is nn.Linear and "weight" in dtypes:
        return functools.partial(_linear_in_parts, module)
    return functools.partial(_converted_call, module, dtypes)


def _converted_rows(table: nn.Embedding, dtype: torch.dtype, indices: Tensor) -> Tensor:
    return nn.Embedding.forward(table, indices).to(dtype)


def _linear_in_parts(layer: nn.Linear, x: Tensor) -> Tensor:
    parts = layer.weight.split(max(1, _ELEMENTS_AT_ONCE // layer.in_features))
    y = torch.cat([nn.functional.linear(x, part.to(x.dtype)) for part in parts], dim=-1)
    return y if layer.bias is None else y + layer.bias.to(x.dtype)


def _converted_call(module: nn.Module, dtypes: Mapping[str, torch.dtype], *args: object, **kwargs: object) -> object:
    tables = {name: module._parameters if name in module._parameters else module._buffers for name in dtypes}
    stored = {name: getattr(module, name) for name in dtypes}
    try:
        for name, dtype in dtypes.items():
            tables[name][name] = stored[name].to(dtype)
        return type(module).forward(module, *args, **kwargs)
    finally:
        for name, tensor in stored.items():
            tables[name][name] = tensor
