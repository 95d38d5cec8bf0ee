"""Stands in for the forward of transformers' experts, and for PEFT's LoRA on them.

transformers needs all experts' weights in one tensor, and PEFT adds its update to a copy of that in each call. We read
the weights where they are, and pass each token through its own experts' two factors.
"""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers.integrations import moe

from executorch_go import _torch_private
from executorch_go._engine.steps.modes import NoAutocast
from executorch_go._hf.models import substitutes
from executorch_go._recording.operators import expert_product
from executorch_go._recording.step import is_recording

# The attribute that marks the experts of our models.
_IS_OURS = "_executorch_go_routes"
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
# What transformers can say of its experts, and we follow.
_KNOWN_TRAITS = {"has_bias", "has_gate", "has_post_expert_norm", "is_concatenated", "is_transposed"}
# The LoRA layers that the running call has passed through, each with the name of an adapter.
_updates: contextvars.ContextVar[tuple[tuple[ParamWrapper, str], ...]] = contextvars.ContextVar("updates", default=())


def offer(model: nn.Module) -> None:
    for module in filter(_is_known, model.modules()):
        setattr(module, _IS_OURS, True)
        substitutes.offer(type(module), "forward", _forward)
    substitutes.offer(ParamWrapper, "_activate_lora", _activate_lora)


def are_in(model: nn.Module) -> bool:
    return any(hasattr(each, _IS_OURS) for each in model.modules())


def weights_in(model: nn.Module) -> Iterator[str]:
    for path, module in model.named_modules():
        yield from (f"{path}.{name}" for name in _WEIGHTS if hasattr(module, _IS_OURS) and hasattr(module, name))


def _is_known(module: nn.Module) -> bool:
    if substitutes.home_of(type(module).forward) not in (moe.__name__, substitutes.__name__):
        return False
    traits = inspect.signature(moe.use_experts_implementation).parameters
    others = (trait for name, trait in traits.items() if name not in _KNOWN_TRAITS)
    return all(getattr(module, trait.name, trait.default) is trait.default for trait in others)


def _is_ours(module: Any) -> bool:
    """A GPU is better served by transformers' grouped products, and our operators have only plain gradients."""
    is_transformed = _torch_private.is_inside_transform() or _torch_private.is_inside_forward_ad()
    return hasattr(module, _IS_OURS) and next(module.parameters()).is_cpu and not is_transformed


def _activate_lora(layer: ParamWrapper, active_adapters: list[str]) -> Any:
    base, adapters = layer.get_base_layer(), [name for name in active_adapters if name in layer.lora_A]
    is_heeded = substitutes.home_of(base.forward) == substitutes.__name__
    if is_heeded and _is_ours(base) and layer.parameter_name in _WEIGHTS:
        return _updating([(layer, name) for name in adapters])
    return _replacing_weight(layer, adapters) if is_recording() else NotImplemented


@contextlib.contextmanager
def _replacing_weight(layer: ParamWrapper, adapters: list[str]) -> Iterator[None]:
    """For any other weight, such as a router's. PEFT's parametrization writes to it, which a graph cannot."""
    parameters, name = getattr(layer.get_base_layer(), _torch_private.PARAMETERS), layer.parameter_name
    weight = parameters[name]
    try:
        for adapter in adapters:
            parameters[name] = parameters[name] + layer.get_delta_weight(adapter)
        yield
    finally:
        parameters[name] = weight


@contextlib.contextmanager
def _updating(updates: list[tuple[ParamWrapper, str]]) -> Iterator[None]:
    token = _updates.set((*_updates.get(), *updates))
    try:
        yield
    finally:
        _updates.reset(token)


def _forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Any:
    if not _is_ours(module):
        return NotImplemented
    _, hidden, choices, shares = inspect.signature(module.__class__.forward).bind(module, *args, **kwargs).args
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else module.down_proj.dtype
    choices, shares = choices.long(), shares.unsqueeze(-1)

    name = "gate_up_proj" if module.has_gate else "up_proj"
    inner = _with_bias(_product(module, name, hidden.to(dtype), choices, sums=False), module, name, choices)
    inner = (module._apply_gate if module.has_gate else module.act_fn)(inner.flatten(0, 1)).unflatten(0, choices.shape)

    if getattr(module, "has_post_expert_norm", False):
        results = _product(module, "down_proj", inner.to(dtype), choices, sums=False)
        results = _with_bias(results, module, "down_proj", choices)
        results = module._apply_post_expert_norm(results.flatten(0, 1), choices.flatten()).view_as(results)
        return (results * shares).sum(1).to(hidden.dtype)
    # With the shares applied first, no choice's own result need be kept.
    total = _product(module, "down_proj", (inner * shares).to(dtype), choices, sums=True)
    if module.has_bias:
        total = total + (nn.functional.embedding(choices, module.down_proj_bias) * shares).sum(1)
    return total.to(hidden.dtype)


def _with_bias(rows: Tensor, module: Any, name: str, choices: Tensor) -> Tensor:
    return rows + nn.functional.embedding(choices, getattr(module, f"{name}_bias")) if module.has_bias else rows


def _product(module: Any, name: str, x: Tensor, choices: Tensor, *, sums: bool) -> Tensor:
    weights = getattr(module, name)
    with NoAutocast():
        y: Tensor = expert_product(x, choices, weights, not module.is_transposed, sums)
        for layer, adapter in _updates.get():
            if layer.parameter_name == name and layer.get_base_layer() is module:
                down, up = factors_of(layer, adapter)
                narrow = expert_product(x, choices, down, True, False)
                y = y + expert_product(narrow, choices, up, False, sums) * layer.scaling[adapter]
    return y


def factors_of(layer: ParamWrapper, adapter: str) -> tuple[Tensor, Tensor]:
    """Each is [expert, rank, feature]. PEFT lists A's rows expert by expert, but B's columns rank by rank."""
    down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    count = layer.num_experts
    return down.unflatten(0, (count, -1)), up.unflatten(1, (-1, count)).permute(2, 1, 0).contiguous()
