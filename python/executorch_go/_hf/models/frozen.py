"""Gives an empty model the tensors of a checkpoint, as they are mapped."""

import collections
from collections.abc import Container, Iterable, Iterator, Mapping

import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from executorch_go._errors import Code, Error
from executorch_go._files.datamap import Entry, load_entries
from executorch_go._files.source import PackedSource
from executorch_go._hf.models import configs
from executorch_go._hf.models.stored import Packed, StoredWeight, Unconverted
from executorch_go._text import quoted, shaped

# What GPTQ, AWQ, MLX, bitsandbytes, compressed-tensors and the float8 formats store for a layer.
_PARTS_OF_QUANTIZED = frozenset(
    {"qweight", "qzeros", "scales", "absmax", "SCB", "weight_packed", "weight_scale", "weight_scale_inv"}
)
_OTHER_HEADS = frozenset({"score", "classifier", "qa_outputs", "multiple_choice_head", "v_head"})


def main_dtype(entries: Mapping[str, Entry]) -> str:
    """The floating dtype of most of the bytes."""
    sizes: collections.Counter[str] = collections.Counter()
    for entry in entries.values():
        if entry.layout is not None and "float" in entry.layout.dtype:
            sizes[entry.layout.dtype] += entry.range.size
    return max(sizes, key=sizes.__getitem__, default="float32")


def require_plain_weights(entries: Mapping[str, Entry]) -> None:
    """Levels would be taken for the weights themselves, since the model has no use for their scales."""
    for key, entry in entries.items():
        dtype = "" if entry.layout is None else entry.layout.dtype
        if dtype.startswith(("float8", "float4")) or (key.endswith(".weight") and "int" in dtype):
            raise configs.already_quantized(f"{key!r} is {dtype}")
        if key.rpartition(".")[2] in _PARTS_OF_QUANTIZED:
            raise configs.already_quantized(f"its key {key!r} shows")


def require_no_other_head(model: nn.Module, entries: Mapping[str, Entry]) -> None:
    """A config.json need not say what its model was for."""
    children = dict(model.named_children())
    for key in entries:
        head = key.partition(".")[0]
        if head in _OTHER_HEADS and head not in children:
            raise configs.of_another_task(f"with {key!r} it is a classifier or the like")


def fill(
    model: transformers.PreTrainedModel, entries: Mapping[str, Entry], *, may_lack: Container[str] = ()
) -> dict[Tensor, str]:
    """Reads no weight. Returns the key of each tensor that it put in, since PEFT will change the names."""
    declared = model.state_dict(keep_vars=True)
    keys = keys_for(model, declared, entries)
    _require_fit(declared, keys, entries, may_lack)
    plain = {key: entries[key] for key in keys.values() if not isinstance(entries[key].range.source, PackedSource)}
    mapped = load_entries(plain, weights_in_place=True)

    tensors: dict[str, Tensor] = {}
    for name, key in keys.items():
        if key not in tensors:
            value, dtype = mapped.get(key), declared[name].dtype
            if not isinstance(value, Tensor):
                value = StoredWeight.over(Packed.at(key, entries[key]), dtype)
            elif value.dtype != dtype:
                value = StoredWeight.over(Unconverted(value), dtype)
            is_parameter = isinstance(declared[name], nn.Parameter)
            tensors[key] = nn.Parameter(value, requires_grad=False) if is_parameter else value
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, tensors[key])
    return {tensor: key for key, tensor in tensors.items()}


def named_tensors(module: nn.Module, *, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, a tied one under each of its names."""
    yield from module.named_parameters(recurse=recurse, remove_duplicate=False)
    yield from module.named_buffers(recurse=recurse, remove_duplicate=False)


def keys_for(model: transformers.PreTrainedModel, declared: dict[str, Tensor], stored: Iterable[str]) -> dict[str, str]:
    """The checkpoint's key for each name of the model that has one, by transformers' own renaming."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    keys = {}
    rearranged = []
    for key in stored:
        name, conversion = rename_source_key(key, renamings, converters, model.base_model_prefix, declared)
        if name not in declared:
            name, conversion = rename_source_key(key, [], [], model.base_model_prefix, declared)
        if conversion is not None:
            rearranged.append(key)
        elif name in declared:
            keys[name] = key
    if rearranged:
        raise Error(
            f"transformers merges or splits {len(rearranged)} of its weights as it loads them, such as "
            f"{rearranged[0]!r}, so they cannot be used in place",
            Code.NOT_SUPPORTED,
        )
    # A tied weight is stored under one of its names.
    key_of_tensor = {declared[name]: key for name, key in keys.items()}
    return {name: keys.get(name, key_of_tensor[tensor]) for name, tensor in declared.items() if tensor in key_of_tensor}


def _require_fit(
    declared: Mapping[str, Tensor], keys: Mapping[str, str], entries: Mapping[str, Entry], may_lack: Container[str]
) -> None:
    # A buffer that the checkpoint lacks keeps the value that the model gave it.
    absent = [name for name, tensor in declared.items() if name not in keys and tensor.is_meta and name not in may_lack]
    problems = [f"it lacks {quoted(absent)}"] if absent else []
    for name, key in keys.items():
        tensor, layout = declared[name], entries[key].layout
        if layout is None or layout.sizes != tensor.shape or ("float" in layout.dtype) != tensor.is_floating_point():
            problems.append(f"key {key!r} should be {shaped(tensor.dtype, tensor.shape)}, but is {layout}")
    if problems:
        lines = "\n".join(dict.fromkeys(problems))
        raise Error(f"its weights do not fit its config.json:\n{lines}", Code.INVALID_EXTERNAL_DATA)
