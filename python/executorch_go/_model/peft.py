"""PEFT's folder format for LoRA adapters."""

import collections
import json
import math
import os
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from executorch_go._errors import BadTypeError, Code, Error
from executorch_go._files import store
from executorch_go._model import lora_names, peft_config, peft_fit
from executorch_go._model.lora_graph import LoraGraph
from executorch_go._model.peft_config import Config, is_or_ends_with
from executorch_go._model.peft_fit import Layer
from executorch_go._text import quoted

_WEIGHTS = "adapter_model.safetensors"


def locate(path: Path) -> tuple[Path, Config | None]:
    """Finds an adapter's weights, and its configuration if it is PEFT's folder or the weights in one."""
    if not os.path.isdir(path):
        beside = path.parent / peft_config.FILE_NAME
        return path, Config.read(beside) if path.name == _WEIGHTS and os.path.exists(beside) else None
    if not os.path.exists(path / _WEIGHTS):
        is_pickle = os.path.exists(path / "adapter_model.bin")
        hint = "; adapter_model.bin is a pickle, so save it with safe_serialization=True" if is_pickle else ""
        raise Error(f"{str(path)!r} has no {_WEIGHTS}{hint}", Code.ACCESS_FAILED)
    return path / _WEIGHTS, Config.read(path / peft_config.FILE_NAME)


def root_for(names: Collection[str], submodule: str) -> str:
    """The prefix of the program's names that leads to the model which PEFT will wrap."""
    roots = {lora_names.root_of(name) for name in names if lora_names.factor_of(name)}
    if not roots and names:
        raise _not_plain(next(iter(names)))
    if not roots:
        raise Error("the program names no LoRA weights to save", Code.NOT_FOUND)
    if len(roots) > 1:
        raise Error(
            f"there are adapters under {quoted(sorted(roots))}, and a PEFT folder holds one", Code.NOT_SUPPORTED
        )
    return roots.pop() or (f"{submodule}." if submodule else "")


def biases(choice: object, root: str, frozen: Collection[str]) -> list[str]:
    """The constants that LoraConfig's `bias` makes part of the adapter."""
    if choice not in ("all", "lora_only") or not lora_names.root_of(root):
        return []
    ending = ".bias" if choice == "all" else ".base_layer.bias"
    return sorted(name for name in frozen if name.startswith(root) and name.endswith(ending))


def save(
    weights: Mapping[str, Tensor],
    folder: Path,
    *,
    root: str,
    graph: LoraGraph,
    frozen: Collection[str],
    options: Mapping[str, Any],
) -> None:
    """`frozen` has the names of the program's constants, and `options` the user's part of the configuration."""
    alpha = options["lora_alpha"]
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise Error(f"lora_alpha must be the positive number that the model was exported with, not {alpha!r}")
    paths = _paths_in_base(weights, root)
    layers = peft_fit.layers_of(paths)
    text = _config_text(_derived_config(weights, layers, root, graph), options)

    config = Config(json.loads(text), "the configuration")
    fit = peft_fit.compare(config, layers, weights, graph)
    problems = fit.problems + _unsaved_modules(config, paths, root, frozen)
    if problems:
        raise Error("\n".join(["PEFT would not load this as the same model:", *problems]), Code.NOT_SUPPORTED)
    for warning in fit.warnings:
        warnings.warn(warning, stacklevel=3)

    keyed = {
        lora_names.ROOT + path: weights[name].detach() / fit.ratios[name] if name in fit.ratios else weights[name]
        for name, path in paths.items()
    }
    store.make_folder(folder)
    companion = store.TextFile(folder / peft_config.FILE_NAME, text)
    store.save_file(keyed, folder / _WEIGHTS, "safetensors", companion=companion)


def _not_plain(name: str) -> Error:
    return Error(f"{name!r} is not a plain LoRA weight, so a PEFT folder cannot hold it", Code.NOT_SUPPORTED)


def _paths_in_base(names: Collection[str], root: str) -> dict[str, str]:
    """Takes the program's names to the keys of PEFT's file, apart from the root."""
    names_by_path: dict[str, str] = {}
    for name in names:
        if not name.startswith(root):
            raise Error(f"{name!r} lies outside the model at {root!r}, so PEFT cannot load it", Code.NOT_SUPPORTED)
        path = name.removeprefix(root)
        # PEFT loads any weight of its own modules, such as a bias, but a foreign model's are named otherwise.
        is_ordinary = bool(lora_names.root_of(root)) and not lora_names.is_adapter_weight(path)
        if not (lora_names.factor_of(path) or lora_names.saved_module_of(path) or is_ordinary):
            raise _not_plain(name)
        first = names_by_path.setdefault(lora_names.file_form(path), name)
        if first != name:
            raise Error(f"{first!r} and {name!r} are of two adapters, and a PEFT folder holds one", Code.NOT_SUPPORTED)
    return {name: path for path, name in names_by_path.items()}


def _derived_config(weights: Mapping[str, Tensor], layers: list[Layer], root: str, graph: LoraGraph) -> dict[str, Any]:
    whole = [layer for layer in layers if peft_fit.is_whole(layer, weights)]
    ranks = {layer.module: peft_fit.rank_of(layer, weights, graph) for layer in whole}
    usual_rank = max(collections.Counter(ranks.values()).items(), key=lambda item: item[1], default=(1, 0))[0]
    merged = {name for name, update in graph.updates.items() if update.merged}
    derived = {
        "peft_type": "LORA",
        "r": usual_rank,
        "target_modules": sorted(layer.module for layer in whole if layer.names["A"] not in merged),
        "rank_pattern": {_pattern_for(module, ranks): rank for module, rank in ranks.items() if rank != usual_rank},
        "inference_mode": True,
    }
    saved_modules = {lora_names.saved_module_of(name.removeprefix(root)) for name in weights}
    if saved_modules - {None}:
        derived["modules_to_save"] = sorted(filter(None, saved_modules))
    if any("bias" in layer.names for layer in layers):
        derived["lora_bias"] = True
    return derived


def _pattern_for(module: str, modules: Collection[str]) -> str:
    """PEFT takes a key of rank_pattern for a regular expression that may match the end of any module's path."""
    is_plain = re.fullmatch(r"[\w.]+", module) is not None
    if is_plain and not any(other != module and re.fullmatch(rf"(.*\.)?{module}", other) for other in modules):
        return module
    return f"^{re.escape(module)}"


def _config_text(derived: dict[str, Any], options: Mapping[str, Any]) -> str:
    chosen = {field: value for field, value in options.items() if value is not None or field not in derived}
    try:
        # PEFT keeps some fields as sets.
        return json.dumps(derived | chosen, indent=2, default=sorted) + "\n"
    except (TypeError, ValueError) as failure:
        raise BadTypeError(f"the configuration cannot be written as JSON: {failure}") from None


def _unsaved_modules(config: Config, paths: Mapping[str, str], root: str, frozen: Collection[str]) -> list[str]:
    """PEFT fails on a module in modules_to_save whose weights are not in the file."""
    lacking = [] if frozen else config.modules_without_weights(list(paths.values()))
    for name in frozen:
        *modules, _ = name.removeprefix(root).split(".")
        if not name.startswith(root) or name in paths or "original_module" in modules:
            continue
        ancestors = [".".join(modules[:length]) for length in range(1, len(modules) + 1)]
        if any(is_or_ends_with(ancestor, config.modules_to_save) for ancestor in ancestors):
            lacking.append(name)
    if not lacking:
        return []
    return [f"modules_to_save or task_type asks for {quoted(sorted(lacking))}, which the program keeps in its base"]
