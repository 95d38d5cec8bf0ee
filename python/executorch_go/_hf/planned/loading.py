"""Builds the model of `from_pretrained`."""

import copy
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

from executorch_go import _quiet
from executorch_go._caller import stacklevel_of_user
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files import datamap, tensors
from executorch_go._files.source import StrPath, expanded
from executorch_go._hf.models import architecture, configs, frozen, packed_base
from executorch_go._hf.models.adapted import explaining_failures
from executorch_go._hf.models.checkpoint import Checkpoint
from executorch_go._hf.models.stored import as_stored, parts_of
from executorch_go._hf.options import DTYPES
from executorch_go._hf.planned import saving, wanted
from executorch_go._hf.planned.backbone import Backbone
from executorch_go._hf.planned.head import Head
from executorch_go._model.provenance import base_mismatch
from executorch_go._native import go, messages
from executorch_go._text import quoted, summary_of

_LANGUAGE_MODEL = transformers.AutoModelForCausalLM
# By PEFT's task type.
_KINDS = {
    None: _LANGUAGE_MODEL,
    "CAUSAL_LM": _LANGUAGE_MODEL,
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "QUESTION_ANS": transformers.AutoModelForQuestionAnswering,
    "FEATURE_EXTRACTION": transformers.AutoModel,
}


@dataclasses.dataclass(frozen=True)
class Options:
    dtype: str | None
    bits: int | None
    memory_limit: int | None
    int8: bool
    config: dict[str, Any]


def load(name: StrPath, adapter: object, options: Options) -> peft.PeftModel:
    if isinstance(adapter, peft.PeftConfig):
        # PEFT writes what it finds into the configuration, which may serve another model next.
        saved, lora = None, copy.deepcopy(adapter)
    elif adapter is None or isinstance(adapter, str | os.PathLike):
        saved = expanded(name if adapter is None else adapter)
        lora = saved_config(saved)
    else:
        raise BadTypeError(f"lora_config must be a LoraConfig or an adapter's folder, not {type_name(adapter)}")
    checkpoint = base_named_by(lora, saved) if adapter is None else Checkpoint.find(name, lora.revision)
    trained_on = saving.trained_on(saved) if saved else None
    if adapter is None and options.bits is None:
        options = dataclasses.replace(options, bits=saving.bits_of(trained_on))

    with explaining_failures(checkpoint.name, "load"):
        fields = (_sizes_in(saved) if saved else {}) | options.config
        words = fields.pop("vocab_size", None)
        base, filled, described = _base_of(checkpoint, lora.task_type, fields, options)
        mismatch = trained_on and base_mismatch(described, trained_on)
        if mismatch and adapter is None:
            raise Error(f"the adapter would give another model: {mismatch}. To go on all the same, name the base too")
        if mismatch:
            warnings.warn(f"{saved!r} now gives another model: {mismatch}", stacklevel=stacklevel_of_user())
        words = words or max([base.get_input_embeddings().num_embeddings, *(index + 1 for index in _new_tokens(lora))])
        if words != base.get_input_embeddings().num_embeddings:
            base.resize_token_embeddings(words)
        if saved:
            model = peft.PeftModel.from_pretrained(base, saved, is_trainable=True)
        else:
            model = architecture.with_lora(base, lora, as_peft_does=True)
    put_on_the_engine(model, filled, options.memory_limit, int8=options.int8)
    model.save_pretrained = saving.SavePretrained(model, described)
    return model


def base_named_by(lora: peft.PeftConfig, adapter: str | None) -> Checkpoint:
    try:
        return Checkpoint.find(lora.base_model_name_or_path or "", lora.revision)
    except Error as failure:
        raise Error(
            f"the base of {adapter!r} is missing: {failure}. If it has moved, name it too", failure.code
        ) from None


def put_on_the_engine(
    model: peft.PeftModel, filled: Mapping[Tensor, str], memory_limit: int | None, *, int8: bool
) -> None:
    base = model.get_base_model()
    backbone = Backbone(base, memory_limit, int8=int8)
    if backbone.module is not base and base.get_output_embeddings() is not None:
        Head(backbone)
        wanted.watch_for_trl(model)
    model._ddp_params_and_buffers_to_ignore = _StillMapped(model, filled)
    model.to = functools.partial(_to_plain_cpu, model)


def _to_plain_cpu(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Under torchrun, accelerate moves a model to "cpu:0", for which torch would copy every weight."""

    def plain(given: Any) -> Any:
        return "cpu" if isinstance(given, str | torch.device) and str(given).startswith("cpu:") else given

    moved: nn.Module = type(model).to(model, *map(plain, args), **{name: plain(each) for name, each in kwargs.items()})
    return moved


class _StillMapped:
    """The names of the weights that DDP need not send. Receiving one would make a private copy of it."""

    def __init__(self, model: nn.Module, filled: Mapping[Tensor, str]) -> None:
        self._model = model
        self._addresses = {_address_of(tensor) for tensor in filled}

    def __iter__(self) -> Iterator[str]:
        named = frozen.named_tensors(self._model)
        return (name for name, each in named if not each.requires_grad and _address_of(each) in self._addresses)


def _address_of(tensor: Tensor) -> int:
    stored = as_stored((*parts_of(tensor), tensor)[0])
    return (stored if isinstance(stored, Tensor) else stored.matrix.levels).data_ptr()


def saved_config(name: str) -> peft.PeftConfig:
    if os.path.exists(name) and not os.path.isfile(os.path.join(name, peft.utils.CONFIG_NAME)):
        raise Error(f"{name!r} has no adapter_config.json; to add a new adapter to a model, give a LoraConfig too")
    try:
        return peft.PeftConfig.from_pretrained(name)
    except Exception as failure:
        raise Error(
            f"{name!r} is no saved adapter ({summary_of(failure)}); to add a new one to a model, give a LoraConfig too",
            Code.ACCESS_FAILED,
        ) from failure


def _sizes_in(adapter: str) -> dict[str, Any]:
    """An adapter that holds the embeddings or a classifier's head says how large those are."""
    weights = peft.load_peft_weights(adapter, device="cpu")
    sizes = {}
    for key, weight in weights.items():
        *_, layer, kind = key.replace(".base_layer", "").replace(".token_adapter", "").split(".")
        if kind == "weight" and layer in ("score", "classifier"):
            sizes["num_labels"] = len(weight)
        if kind == "weight" and layer in ("embed_tokens", "wte", "embed_in", "word_embeddings", "lm_head"):
            sizes["vocab_size"] = len(weight)
    return sizes


def _new_tokens(lora: peft.PeftConfig) -> list[int]:
    indices = getattr(lora, "trainable_token_indices", None) or []
    return [index for each in indices.values() for index in each] if isinstance(indices, dict) else list(indices)


def _base_of(
    checkpoint: Checkpoint, task: str | None, fields: Mapping[str, Any], options: Options
) -> tuple[transformers.PreTrainedModel, dict[Tensor, str], messages.Base]:
    if task not in _KINDS:
        raise configs.unfit(f"the task type is {task!r}, and not one of {quoted(each for each in _KINDS if each)}")
    kind, described = _KINDS[task], checkpoint.describe()
    config = configs.config_of(described)
    configs.require_causal_lm(config, any_head=kind is not _LANGUAGE_MODEL)
    for field, value in fields.items():
        if field == "torch_dtype":
            raise BadTypeError("from_pretrained takes dtype, which is transformers' newer name for torch_dtype")
        owner = config if hasattr(config, field) else config.get_text_config()
        if not hasattr(owner, field):
            raise BadTypeError(f"{field!r} is neither an option of from_pretrained nor a field of its configuration")
        setattr(owner, field, value)
    configs.give_name(config, checkpoint.name)

    sources = checkpoint.open_weights()
    entries = datamap.read_entries(sources)
    frozen.require_plain_weights(entries)
    dtype = options.dtype or frozen.main_dtype(entries)
    if dtype not in DTYPES:
        raise configs.unfit(f"its weights are {dtype}; choose a dtype to compute in")
    # transformers draws no numbers for the weights that it loads, so a seed gives the adapter that it would.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), _quiet.without_logs():
        base = architecture.empty_model(config, tensors.dtype_named(dtype), None if kind is _LANGUAGE_MODEL else kind)
    architecture.set_generation_config(base, described)
    if options.bits:
        sources = [packed_base.source_for(base, sources, entries, options.bits)]
        entries = datamap.read_entries(sources)

    in_backbone = set(base.base_model.parameters())
    is_new_head = kind is not _LANGUAGE_MODEL
    head = [name for name, each in base.named_parameters() if is_new_head and each not in in_backbone]
    filled = frozen.fill(base, entries, may_lack=head)
    if not is_new_head:
        frozen.require_no_other_head(base, entries)
    for module in base.modules():
        if any(each.is_meta for each in module.parameters(recurse=False)):
            base._init_weights(module.to_empty(device="cpu", recurse=False))
    return base, filled, go.describe_base(datamap.open_map(sources), checkpoint.name, sorted(set(filled.values())))
