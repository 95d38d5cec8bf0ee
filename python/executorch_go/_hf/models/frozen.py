"""Gives an empty model the tensors of a checkpoint, as they are mapped."""

import collections
import math
from collections.abc import Container, Iterator, Mapping, Sequence

import torch
import transformers
from torch import Tensor, nn

from executorch_go._errors import Code, Error
from executorch_go._files.datamap import Entry, load_entries
from executorch_go._files.source import PackedSource
from executorch_go._hf.models import configs
from executorch_go._hf.models.encodings import Joined, Packed, Unconverted
from executorch_go._hf.models.keys import keys_for
from executorch_go._hf.models.stored import StoredWeight, parts_of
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
    """Reads no weight. Returns the key of each tensor or part that it put in, since PEFT will change the names."""
    declared = model.state_dict(keep_vars=True)
    keys = keys_for(model, declared, entries)
    _require_fit(declared, keys, entries, may_lack)
    used = {key: entries[key] for own in keys.values() for key in own}
    plain = {key: entry for key, entry in used.items() if not isinstance(entry.range.source, PackedSource)}
    mapped = load_entries(plain, weights_in_place=True)

    def stored_at(key: str, dtype: torch.dtype | None = None) -> Tensor:
        value = mapped.get(key)
        if not isinstance(value, Tensor):
            packed = Packed.at(key, entries[key])
            return StoredWeight.over(packed, dtype or packed.dtype)
        return value if dtype in (None, value.dtype) else StoredWeight.over(Unconverted(value), dtype or value.dtype)

    tensors: dict[tuple[str, ...], Tensor] = {}
    for name, own in keys.items():
        if own not in tensors:
            wanted = declared[name]
            if len(own) == 1:
                value = stored_at(own[0], wanted.dtype)
            else:
                value = StoredWeight.over(Joined(tuple(map(stored_at, own)), tuple(wanted.shape)), wanted.dtype)
            tensors[own] = nn.Parameter(value, requires_grad=False) if isinstance(wanted, nn.Parameter) else value
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, tensors[own])
    return {
        part: key
        for own, tensor in tensors.items()
        for part, key in zip(parts_of(tensor) or [tensor], own, strict=True)
    }


def named_tensors(module: nn.Module, *, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, a tied one under each of its names."""
    yield from module.named_parameters(recurse=recurse, remove_duplicate=False)
    yield from module.named_buffers(recurse=recurse, remove_duplicate=False)


def _misfit_of(tensor: Tensor, keys: Sequence[str], entries: Mapping[str, Entry]) -> str | None:
    wanted = shaped(tensor.dtype, tensor.shape)
    shapes = []
    for key in keys:
        layout = entries[key].layout
        has_kind = layout is not None and ("float" in layout.dtype) == tensor.is_floating_point()
        if layout is None or not has_kind or (len(keys) == 1 and layout.sizes != tensor.shape):
            return f"key {key!r} should be {'' if len(keys) == 1 else 'part of '}{wanted}, but is {layout}"
        shapes.append(layout.sizes)
    row = shapes[0][1:]
    has_rows = all(shape[1:] == row == tensor.shape[tensor.dim() - len(row) :] for shape in shapes)
    if not has_rows or sum(map(math.prod, shapes)) != tensor.numel():
        return f"the {len(keys)} keys from {keys[0]!r} on do not add up to {wanted}"
    return None


def _require_fit(
    declared: Mapping[str, Tensor],
    keys: Mapping[str, Sequence[str]],
    entries: Mapping[str, Entry],
    may_lack: Container[str],
) -> None:
    # A buffer that the checkpoint lacks keeps the value that the model gave it.
    absent = [name for name, tensor in declared.items() if name not in keys and tensor.is_meta and name not in may_lack]
    problems = [f"it lacks {quoted(absent)}"] if absent else []
    problems += filter(None, (_misfit_of(declared[name], own, entries) for name, own in keys.items()))
    if problems:
        lines = "\n".join(dict.fromkeys(problems))
        raise Error(f"its weights do not fit its config.json:\n{lines}", Code.INVALID_EXTERNAL_DATA)
