"""Finds the keys of a checkpoint that hold each of a model's tensors, by transformers' own rules."""

import collections
from collections.abc import Iterable

import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from executorch_go._errors import Code, Error

# The conversions that only lay tensors one after another. The second lists each expert's gate before its other half.
_STACKING = [("MergeModulelist", 0)]
_STACKING_HALVES = [*_STACKING, ("Concatenate", 1)]
_APPENDING = [("Concatenate", 0)]


def keys_for(
    model: transformers.PreTrainedModel, declared: dict[str, Tensor], stored: Iterable[str]
) -> dict[str, tuple[str, ...]]:
    """A name has several keys if its tensor is theirs, one after another."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    keys: dict[str, tuple[str, ...]] = {}
    parts: dict[str, dict[str, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for key in stored:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, declared)
        if name not in declared:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, declared)
        if pattern is not None:
            parts[name][pattern].append(key)
        elif name in declared:
            keys[name] = (key,)
    keys |= {name: _in_order(converter_of[next(iter(found))], found) for name, found in parts.items()}

    # A tied weight is stored under one of its names.
    keys_of = {declared[name]: own for name, own in keys.items()}
    return {name: keys.get(name, keys_of[tensor]) for name, tensor in declared.items() if tensor in keys_of}


def _in_order(converter: WeightConverter, found: dict[str, list[str]]) -> tuple[str, ...]:
    lists = [sorted(found[pattern], key=dot_natural_key) for pattern in converter.source_patterns]
    example = next(key for each in lists for key in each)
    steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
    if steps not in (_STACKING, _STACKING_HALVES, _APPENDING) or len(converter.target_patterns) > 1:
        raise Error(
            f"transformers splits or reorders weights such as {example!r} as it loads them, so they cannot be used in "
            "place",
            Code.NOT_SUPPORTED,
        )
    if steps == _APPENDING:
        return tuple(key for each in lists for key in each)
    if len(set(map(len, lists))) > 1:
        raise Error(f"its weights lack a part of some expert beside {example!r}", Code.INVALID_EXTERNAL_DATA)
    return tuple(key for expert in zip(*lists, strict=True) for key in expert)
