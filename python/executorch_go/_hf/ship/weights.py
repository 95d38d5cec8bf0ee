"""Builds the model in the form that XNNPACK takes: float32, with torchao's tensors for the weights that are packed."""

from collections.abc import Mapping

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from torchao.quantization import IntxUnpackedToInt8Tensor
from torchao.utils import unwrap_tensor_subclass

from executorch_go._engine.kernels.packed import Matrix
from executorch_go._files.datamap import Entry
from executorch_go._files.exports import peft_fields
from executorch_go._hf.models import architecture, configs, frozen
from executorch_go._hf.models.encodings import Packed
from executorch_go._hf.models.stored import as_stored
from executorch_go._native.messages import ExportSettings

# XNNPACK's groups of 4-bit levels are multiples of this.
_GROUP_STEP = 32


def device_model(settings: ExportSettings, base: Mapping[str, Entry], length: int, *, keeps_levels: bool) -> PeftModel:
    """Its LoRA weights only hold the place of an adapter."""
    model = architecture.empty_model(configs.config_of(settings.base), torch.float32)
    architecture.longest_row(model, length)
    architecture.fix_rotary_tables(model)
    frozen.fill(model, base)
    adapted = architecture.with_lora(model, LoraConfig(**peft_fields(settings.lora))).eval()
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            # It matters only to gradients, and would keep the exporter from finding a quantized lookup.
            module.padding_idx = None
        for name, tensor in list(frozen.named_tensors(module, recurse=False)):
            if tensor.is_floating_point():
                converted = _for_device(module, tensor, keeps_levels)
                is_parameter = isinstance(tensor, nn.Parameter)
                setattr(module, name, nn.Parameter(converted, requires_grad=False) if is_parameter else converted)
    unwrap_tensor_subclass(model)
    return adapted


def _for_device(module: nn.Module, tensor: Tensor, keeps_levels: bool) -> Tensor:
    stored = as_stored(tensor)
    if not isinstance(stored, Packed):
        # The exporter writes the whole storage of a tensor.
        return stored.detach().to(torch.float32, copy=True)
    matrix = stored.matrix
    if not (keeps_levels and _has_kernel(module, matrix)):
        return matrix.expanded().float().contiguous()
    quantized: Tensor = IntxUnpackedToInt8Tensor(
        qdata=matrix.unpacked_levels().contiguous(),
        scale=matrix.scales.to(torch.float32, copy=True),
        zero_point=torch.zeros_like(matrix.scales, dtype=torch.int8),
        target_dtype=getattr(torch, f"int{matrix.bits}"),
        block_size=(1, matrix.group),
        dtype=torch.float32,
        # XNNPACK multiplies levels only by levels.
        activation_quantization="int8_asym_per_token" if isinstance(module, nn.Linear) else None,
    )
    return quantized


def _has_kernel(module: nn.Module, matrix: Matrix) -> bool:
    """Whether the device can compute with a layer's levels. If not, it gets the weights that they stand for."""
    if matrix.columns % matrix.group or matrix.columns % 2:
        return False
    if isinstance(module, nn.Embedding):
        return True
    fits = matrix.group % _GROUP_STEP == 0 if matrix.bits == 4 else matrix.group == matrix.columns
    return isinstance(module, nn.Linear) and fits
