"""Compares what PEFT computes with an adapter and what a program's graph computes with it."""

import dataclasses
import math
from collections.abc import Mapping

from torch import Tensor

from executorch_go._model.lora_graph import LoraGraph, Update
from executorch_go._model.lora_names import factor_of
from executorch_go._model.peft_config import Config, is_or_ends_with
from executorch_go._text import quoted

# PEFT's names for a wrapped module, and for a parameter while LoRA is added to it.
_WRAPPING = ("base_layer", "parametrizations", "original")


@dataclasses.dataclass
class Layer:
    """The LoRA weights of one module."""

    # The module's path in the base model.
    module: str
    # The program's names for its weights, by role.
    names: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Fit:
    problems: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    # PEFT's scale over the graph's, for the weights that must make up the difference.
    ratios: dict[str, float] = dataclasses.field(default_factory=dict)


def layers_of(paths: Mapping[str, str]) -> list[Layer]:
    """Groups LoRA weights. `paths` takes the program's names to names within the base model."""
    layers: dict[str, Layer] = {}
    for name, path in paths.items():
        if factor := factor_of(path):
            layers.setdefault(factor.module, Layer(factor.module)).names[factor.role] = name
    return list(layers.values())


def rank_of(layer: Layer, weights: Mapping[str, Tensor], graph: LoraGraph) -> int:
    update = graph.updates.get(layer.names["A"])
    return weights[layer.names["A"]].shape[0] // (update.stacked if update else 1)


def is_whole(layer: Layer, weights: Mapping[str, Tensor]) -> bool:
    if not {"A", "B"} <= layer.names.keys():
        return False
    a, b = weights[layer.names["A"]], weights[layer.names["B"]]
    return (
        a.dim() >= 2 and b.dim() >= 2 and a.shape[0] == b.shape[1] and a.is_floating_point() and b.is_floating_point()
    )


def compare(config: Config, layers: list[Layer], weights: Mapping[str, Tensor], graph: LoraGraph) -> Fit:
    fit = Fit(warnings=config.doubts())
    if graph.has_unnamed_factors:
        fit.problems.append("the program has frozen LoRA weights with no names; export it with external_constants")
    if config.ties_weights and (config.modules_to_save or any(map(_may_be_tied, layers))):
        fit.problems.append("ensure_weight_tying makes PEFT share weights that the program keeps apart")
    if absent := config.random_targets([layer.module for layer in layers]):
        fit.problems.append(f"init_lora_weights=False gives random LoRA to {quoted(absent)}, which has no weights here")

    rescaled: list[tuple[Layer, Update]] = []
    for layer in layers:
        if not is_whole(layer, weights):
            fit.problems.append(f"{layer.module!r} lacks a matching pair of lora_A and lora_B")
            continue
        update = graph.updates.get(layer.names["B"])
        problem = _problem_of(config, layer, rank_of(layer, weights, graph), update)
        if problem:
            fit.problems.append(f"{layer.module!r} {problem}")
        elif update and not math.isclose(config.scale(layer.module), update.scale, rel_tol=update.rounding):
            rescaled.append((layer, update))

    for layer, update in rescaled:
        scale = config.scale(layer.module)
        if not scale or not update.scale or not math.isfinite(update.scale):
            fit.problems.append(f"{layer.module!r} has a scale of {scale:g} by its lora_alpha, not {update.scale:g}")
            continue
        fit.ratios |= {name: scale / update.scale for role, name in layer.names.items() if role != "A"}
    if rescaled:
        layer, update = rescaled[0]
        fit.warnings.append(
            f"lora_alpha, alpha_pattern and use_rslora give {len(rescaled)} modules another scale than the program's: "
            f"{layer.module!r} gets {config.scale(layer.module):g}, and the program has {update.scale:g}. "
            "Their lora_B weights are rescaled, so that PEFT and the program compute the same"
        )
    return fit


def _may_be_tied(layer: Layer) -> bool:
    return "lora_embedding" in layer.names.get("A", "") or is_or_ends_with(layer.module, ["lm_head"])


def _problem_of(config: Config, layer: Layer, rank: int, update: Update | None) -> str | None:
    if not config.adapts(layer.module):
        if problem := _parameter_problem(config, layer, update):
            return problem
    elif update and update.merged:
        return "has LoRA on a parameter in the program, so target_parameters must name that, and not target_modules"
    if config.rank(layer.module) != rank:
        return f"has rank {rank}, but r and rank_pattern give it {config.rank(layer.module)}"
    if "bias" in layer.names and not config.has_bias:
        return "has a bias on lora_B, but lora_bias is off"
    if update is None and config.varies_alpha:
        return "has no scale that can be read from the program's graph, so alpha_pattern cannot be checked"
    return None


def _unwrapped(path: str) -> list[str]:
    return [part for part in path.split(".") if part not in _WRAPPING]


def _parameter_problem(config: Config, layer: Layer, update: Update | None) -> str | None:
    """Checks a layer that is not among the target modules."""
    module = ".".join(_unwrapped(layer.module))
    leaves = [target.rpartition(".")[2] for target in config.target_parameters]
    targeted = [leaf for leaf in leaves if is_or_ends_with(f"{module}.{leaf}", config.target_parameters)]
    if update and update.merged and not targeted:
        return "has LoRA on a parameter in the program, but target_parameters names none of its parameters"
    if not targeted:
        return "is left out by target_modules, exclude_modules, layers_to_transform or modules_to_save"
    if update is None or not update.merged:
        return "is adapted through target_parameters, but not so in the program"
    if update.base and not set(targeted).intersection(_unwrapped(update.base)[-1:]):
        return f"has LoRA on {update.base!r} in the program, but target_parameters names {quoted(targeted)}"
    return None
