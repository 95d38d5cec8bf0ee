"""`executorch-go merge`. Each new weight goes to a scratch file and is mapped back, so only one is ever in memory."""

import argparse
import gc
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners import lora
from torch import Tensor, nn
from tqdm import tqdm
from transformers.core_model_loading import revert_weight_conversion

from executorch_go import _progress
from executorch_go._errors import Code, Error
from executorch_go._files import datamap, store
from executorch_go._files.drafts import Draft
from executorch_go._files.peft_folders import ADAPTER_CONFIG
from executorch_go._files.source import expanded
from executorch_go._hf.models import configs, experts
from executorch_go._hf.models.adapted import explaining_failures
from executorch_go._hf.models.checkpoint import Checkpoint
from executorch_go._hf.models.encodings import Packed
from executorch_go._hf.models.stored import StoredWeight, as_stored, parts_of
from executorch_go._hf.planned.loading import saved_config
from executorch_go._hf.tuning import adapter
from executorch_go._hf.tuning.output import outdated_in

_ELEMENTS_AT_ONCE = 2**21
_ADAPTER = "default"


def require_room(folder: str, *, force: bool) -> None:
    path = Path(expanded(folder))
    if (path / ADAPTER_CONFIG).exists():
        raise Error(f"{folder!r} holds an adapter; merge to a folder of its own")
    if not force and any(not each.name.startswith(".") for each in path.glob("*")):
        raise Error(f"{folder!r} is not empty; choose another folder, or pass --force to write there")


def merge(args: argparse.Namespace) -> None:
    require_room(args.folder, force=args.force)
    model = adapter.load_model(args.adapter, args.base, args.dtype)
    checkpoint = Checkpoint.find(model.config.name_or_path)
    bases = (checkpoint.folder, saved_config(expanded(args.adapter)).base_model_name_or_path)
    if os.path.realpath(expanded(args.folder)) in map(os.path.realpath, filter(None, bases)):
        raise Error(f"{args.folder!r} is the adapter's base; merge to another folder")
    if model.active_peft_config.is_prompt_learning:
        raise Error(f"{args.adapter!r} holds a learned prompt, which cannot be merged into weights", Code.NOT_SUPPORTED)

    if configs.config_of(checkpoint.describe()).model_type != model.config.model_type:
        print(f"The folder gets only the text model, as a {type(model.get_base_model()).__name__}.")

    with Draft(args.folder) as draft, explaining_failures(args.adapter, "merge"):
        try:
            tokenizer = adapter.tokenizer_of(args.adapter, model)
        except Error as failure:
            print(f"The folder gets no tokenizer: {failure}")
        else:
            tokenizer.save_pretrained(draft.path)
            ends = adapter.end_tokens(model, tokenizer)
            model.generation_config.eos_token_id = ends[0] if len(ends) == 1 else ends or None
        with tempfile.TemporaryDirectory(dir=draft.path) as scratch, torch.no_grad():
            _write(model, _Scratch(Path(scratch)), draft.path, shows_progress=args.progress)
            # Windows cannot remove a file that is mapped.
            del model
            gc.collect()
        # safetensors leaves its files readable only by their owner.
        for path in draft.path.glob("*.safetensors"):
            shutil.copymode(draft.path / "config.json", path)
        draft.publish(last="config.json", remove=outdated_in(Path(expanded(args.folder)), draft.path))
    print(f"Wrote the merged model to {args.folder!r}")


class _Scratch:
    def __init__(self, folder: Path) -> None:
        self._paths = (folder / f"{number}.ptd" for number in itertools.count())

    def mapped(self, weight: Tensor) -> nn.Parameter:
        return nn.Parameter(self.all_mapped({"weight": weight})["weight"], requires_grad=False)

    def all_mapped(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        path = next(self._paths)
        store.save_ptd(weights, path)
        return datamap.load_entries(datamap.read_entries([path]))


def _write(model: peft.PeftModel, scratch: _Scratch, folder: Path, *, shows_progress: bool) -> None:
    base = model.get_base_model()
    layers = [(name, each) for name, each in base.named_modules() if isinstance(each, lora.LoraLayer)]
    seconds = _progress.seconds_between_draws()
    for name, layer in tqdm(layers, unit="layer", disable=not shows_progress, mininterval=seconds):
        if not isinstance(layer, lora.ParamWrapper):
            _merge_layer(layer)
            layer.base_layer.weight = scratch.mapped(layer.base_layer.weight)
            base.set_submodule(name, layer.base_layer)

    updates = _take_updates_of_experts([layer for _, layer in layers])
    # This takes the rest, such as modules_to_save.
    merged = model.merge_and_unload()
    joined = {name for name, weight in merged.named_parameters() if parts_of(weight)}
    in_parts: dict[str, Tensor] = {}
    for name, weight in merged.named_parameters():
        if isinstance(weight, StoredWeight) or weight in updates:
            values = _values_of(weight)
            if weight in updates:
                updates.pop(weight).add_to(values)
            if name in joined:
                # save_pretrained would hold the parts of all weights at once.
                in_parts |= scratch.all_mapped(revert_weight_conversion(merged, {name: values}))
            else:
                weight.data = scratch.mapped(values)
            del values
    embeddings, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    if head is not None and head.weight is not embeddings.weight:
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    whole = {name: weight for name, weight in merged.state_dict().items() if name not in joined}
    merged.save_pretrained(folder, state_dict=whole | in_parts)


class _ExpertUpdate(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float
    is_transposed: bool

    def add_to(self, stack: Tensor) -> None:
        for matrix, down, up in zip(stack.mT if self.is_transposed else stack, self.down, self.up, strict=True):
            matrix.copy_(torch.addmm(matrix.float(), up.t().float(), down.float(), alpha=self.scale))


def _take_updates_of_experts(layers: list[lora.LoraLayer]) -> dict[Tensor, _ExpertUpdate]:
    """PEFT would make each whole, and keep all the new weights in memory. Its layers are left with nothing to merge."""
    updates = {}
    for layer in layers:
        if isinstance(layer, lora.ParamWrapper) and layer.get_param().dim() == 3:
            is_transposed = getattr(layer.get_base_layer(), "is_transposed", False)
            factors = experts.factors_of(layer, _ADAPTER)
            updates[layer.get_param()] = _ExpertUpdate(*factors, layer.scaling[_ADAPTER], is_transposed)
            del layer.lora_A[_ADAPTER]
    return updates


def _merge_layer(layer: lora.LoraLayer) -> None:
    """The layer gets a weight of its own, since its old one may be tied to another."""
    weight = _values_of(layer.base_layer.weight)
    layer.base_layer.weight = nn.Parameter(weight, requires_grad=False)
    if type(layer) is not lora.Linear or layer.lora_variant or layer.lora_bias[_ADAPTER]:
        layer.merge()
        return
    # PEFT would make the whole update twice, and round it before the sum.
    down, up = layer.lora_A[_ADAPTER].weight.float(), layer.lora_B[_ADAPTER].weight.float()
    rows = max(1, _ELEMENTS_AT_ONCE // down.shape[1])
    for part, factor in zip((weight.t() if layer.fan_in_fan_out else weight).split(rows), up.split(rows), strict=True):
        part.copy_(torch.addmm(part.float(), factor, down, alpha=layer.scaling[_ADAPTER]))


def _values_of(weight: Tensor) -> Tensor:
    """A copy. A packed one is expanded in parts, which needs no large temporaries."""
    values = torch.empty(weight.shape, dtype=weight.dtype)
    parts = parts_of(weight) or [weight]
    for part, target in zip(parts, values.view(-1).split([each.numel() for each in parts]), strict=True):
        _copy_stored(as_stored(part), target.view(part.shape))
    return values


def _copy_stored(stored: Tensor | Packed, target: Tensor) -> None:
    if not isinstance(stored, Packed):
        target.copy_(stored)
        return
    matrix = target.flatten(0, -2)
    rows = max(1, _ELEMENTS_AT_ONCE // matrix.shape[1])
    for start in range(0, len(matrix), rows):
        matrix[start : start + rows] = stored.matrix.row_range(start, start + rows).expanded()
