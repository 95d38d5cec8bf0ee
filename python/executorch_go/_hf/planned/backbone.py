"""Runs a transformers model's backbone, from the tokens to the last hidden states, on a plan."""

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import ModelOutput

from executorch_go import _fork
from executorch_go._engine.plans.suspended import Ledger
from executorch_go._hf.models import architecture, recurrences
from executorch_go._hf.planned import arguments, deferred, routers, trl_head, wanted
from executorch_go._hf.planned.eager import Fallback
from executorch_go._hf.planned.forward import Forward, require_only
from executorch_go._hf.planned.graphs import Call, Graphs, UnservedError, checkpointed_layers, without_checkpointing
from executorch_go._model.recorded import RecordedFunction
from executorch_go._native.messages import BatchShape

HIDDEN = "last_hidden_state"
# A model's cache has one of these names, by its kind and the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_MOST_ROWS = 1024
# About what a head needs for a tile of logits.
_MOST_HEAD_BYTES = 32 * 2**20
_BYTES_PER_LOGIT = 16

StandIn = Callable[[dict[str, Any]], Any]
# While this is set, the backbone returns what it gives.
stand_in: contextvars.ContextVar[StandIn | None] = contextvars.ContextVar("stand_in", default=None)
_outer_positions: contextvars.ContextVar[object] = contextvars.ContextVar("outer_positions", default=None)


@contextlib.contextmanager
def given_positions(position_ids: object) -> Iterator[None]:
    """For a model whose forward may not pass them on, as Mamba 2's does not."""
    token = _outer_positions.set(position_ids)
    try:
        yield
    finally:
        _outer_positions.reset(token)


class Backbone(Forward):
    def __init__(self, model: transformers.PreTrainedModel, memory_limit: int | None, *, int8: bool) -> None:
        super().__init__(backbone_of(model))
        self.model = model
        self.lock = _fork.ProcessLock()
        self.bounds = BatchShape(_MOST_ROWS, architecture.longest_row(model))
        self._ledger = Ledger(memory_limit)
        self._int8 = int8
        self.fallback = Fallback(self._ledger)
        self._takes_sdpa = architecture.takes_fused_attention(model)
        self._has_substitutes = True
        # Prompt tuning leaves no mark on the model.
        self._had_adapter = hasattr(model, "peft_config")
        # What the module has returned while it was recorded.
        self._output_class: Any = None

    @functools.cached_property
    def _may_recur(self) -> bool:
        return recurrences.may_be_in(self.model)

    @functools.cached_property
    def _graphs(self) -> Graphs:
        return Graphs(self.module, self.model.config, self._ledger, int8=self._int8)

    @functools.cached_property
    def _router_parts(self) -> "weakref.WeakKeyDictionary[RecordedFunction, list[routers.Part]]":
        """For the graphs that return the routers' logits."""
        return weakref.WeakKeyDictionary()

    @functools.cached_property
    def head_graphs(self) -> Graphs:
        """Those of all that is outside the backbone. The limit has room reserved for them."""
        ledger = Ledger(None, below=self._ledger)
        return Graphs(self.model, self.model.config, ledger, int8=self._int8, without=self.module)

    @functools.cached_property
    def _trl_head(self) -> trl_head.Head:
        return trl_head.Head(self.model, self.head_graphs, self.lock, self.fallback)

    def state(self) -> object:
        """It changes with whatever would change a call's result."""
        return self._graphs.state()

    def forward_operators(self) -> set[str]:
        """Those that its calls without gradients have needed. It is empty if none has run on a plan."""
        return self._graphs.forward_operators

    def is_unloaded(self) -> bool:
        return self._had_adapter and not hasattr(self.model, "peft_config")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An unpickled model may be the first of its type in the process. It is not yet whole here."""
        vars(self).update(state, _has_substitutes=False)

    def run(self, given: dict[str, Any]) -> Any:
        if self._may_recur and "position_ids" not in given and _outer_positions.get() is not None:
            given = given | {"position_ids": _outer_positions.get()}
        substitute = stand_in.get()
        return substitute(given) if substitute else self.serve(given, wanted.by_trl.get())

    def serve(
        self, given: dict[str, Any], tokens: Tensor | None, after_plan: Callable[[ModelOutput], None] = lambda _: None
    ) -> Any:
        """`tokens` says whose hidden states are wanted. Those of the others may be 0."""
        with self.lock.get():
            if not self._has_substitutes:
                architecture.offer_substitutes(self.model)
                self._has_substitutes = True
            if self.is_unloaded():
                return self._decode(given)
            if _wants_cache(given) and not torch.is_grad_enabled():
                with self.fallback.within_the_limit("this call", "it has a cache of keys and values"):
                    return self._decode(given)
            try:
                outputs = self._planned(given, tokens)
            except UnservedError as unserved:
                reason = str(unserved)
            else:
                after_plan(outputs)
                return self.as_asked(outputs, given)
            with self.fallback.running("this call", reason):
                return self._in_eager(given)

    def _in_eager(self, given: Mapping[str, Any]) -> Any:
        if not _may_be_packed(given):
            return self.own(given)
        recurrences.require_resets(self.module, given["position_ids"])
        # A layer that ran again in the backward pass would no longer know the documents.
        keeping = without_checkpointing(self.module) if self._may_recur else contextlib.nullcontext()
        with keeping, self._keeping_documents_apart(given):
            # With a cache, transformers would let packed documents attend to each other.
            return self.own({**given, "use_cache": False})

    def _keeping_documents_apart(self, given: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
        is_needed = self._may_recur and _may_be_packed(given)
        return recurrences.within_documents(given["position_ids"]) if is_needed else contextlib.nullcontext()

    def _decode(self, given: Mapping[str, Any]) -> Any:
        """As in `generate`. Graphs need eager attention, but torch's own is faster on a cache."""
        config = self.model.config
        wants_weights = given.get("output_attentions") or config.output_attentions
        is_free = config._attn_implementation == "eager" and not wants_weights and not torch.is_grad_enabled()
        with _attending(config, "sdpa") if self._takes_sdpa and is_free else contextlib.nullcontext():
            return self.own(given)

    def _planned(self, given: dict[str, Any], tokens: Tensor | None) -> ModelOutput:
        config = self.model.config
        if _wants_cache(given):
            raise UnservedError("it asks for a cache of keys and values, with gradients")
        for name in arguments.MORE_OUTPUTS:
            if given.get(name) or (given.get(name) is None and getattr(config, name, False)):
                raise UnservedError(f"it asks for {name}")
        sorted_out = arguments.sort(given, counts_items=False)
        shape = next(iter(sorted_out.inputs.values())).shape[:2]
        if "position_ids" in sorted_out.inputs and sorted_out.inputs["position_ids"].max() >= self.bounds.length:
            raise UnservedError(f"its plan takes positions below {self.bounds.length}")
        if tokens is None or tokens.shape != shape:
            tokens = torch.ones(shape, dtype=torch.bool)

        def compute(wanted_tokens: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
            with _attending(config, "eager"), self._keeping_documents_apart(inputs):
                outputs = self.own(inputs | sorted_out.for_recording())
            require_only(outputs, [HIDDEN, routers.LOGITS])
            self._output_class = type(outputs)
            # That lets the plan skip the rest.
            result = torch.where(wanted_tokens.unsqueeze(-1), outputs[HIDDEN], 0)
            if routers.LOGITS in outputs:
                result, parts[:] = routers.joined(result, outputs[routers.LOGITS])
            return {HIDDEN: result}

        parts: list[routers.Part] = []
        call = Call(compute, sorted_out.inputs | {"wanted_tokens": tokens}, sorted_out.options, self.bounds, waits=True)
        function, inputs, tensors, needs_gradients = self._graphs.prepare(call)
        is_checkpointing = self.module.training and bool(checkpointed_layers(self.model))
        self._ledger.is_frugal = is_checkpointing
        self._reserve_for_head(shape.numel())
        cache = {} if is_checkpointing else self._default_cache(given)
        hidden = function.waiting(inputs, tensors) if needs_gradients else function.results(inputs, tensors)[0]
        self._trl_head.offer()
        others = {}
        if parts := self._router_parts.setdefault(function, parts):
            hidden, others[routers.LOGITS] = routers.parted(hidden, parts)
        return self._output_class(last_hidden_state=hidden, **cache, **others)

    def _reserve_for_head(self, tokens: int) -> None:
        if self._ledger.limit is not None:
            words = getattr(self.model.config.get_text_config(), "vocab_size", 0)
            gradients = sum(each.nbytes for each in self.head_graphs.survey().tensors.values() if each.requires_grad)
            self._ledger.reserved = min(tokens * words * _BYTES_PER_LOGIT, _MOST_HEAD_BYTES) + 2 * gradients

    def _default_cache(self, given: dict[str, Any]) -> dict[str, Any]:
        """Most configurations ask for a cache, and few callers read it."""
        is_asked = given.get("use_cache") is None and getattr(self.model.config.get_text_config(), "use_cache", False)
        name = next((each.name for each in dataclasses.fields(self._output_class) if each.name in _CACHE_NAMES), None)
        if not is_asked or name is None:
            return {}

        kept = deferred.copy_of(given)

        def compute() -> Any:
            with self.lock.get():
                return getattr(self.own(kept | {"return_dict": True}), name)

        return {name: deferred.DeferredCache(deferred.later(compute, name, self.state))}


def backbone_of(model: transformers.PreTrainedModel) -> nn.Module:
    """OPT's head calls the decoder inside its backbone. Gemma 4's backbone has work to do even without its towers."""
    backbone: nn.Module = model.base_model
    children = list(backbone.children())
    is_wrapper = len(children) == 1 and isinstance(children[0], transformers.PreTrainedModel)
    return children[0] if is_wrapper and model.config.get_text_config() is model.config else backbone


def _may_be_packed(given: Mapping[str, Any]) -> bool:
    return given.get("position_ids") is not None and given.get("attention_mask") is None and not _wants_cache(given)


def _wants_cache(given: Mapping[str, Any]) -> bool:
    return any(given.get(name) is not None for name in _CACHE_NAMES) or bool(given.get("use_cache"))


@contextlib.contextmanager
def _attending(config: transformers.PreTrainedConfig, implementation: str) -> Iterator[None]:
    chosen = config._attn_implementation
    try:
        config._attn_implementation = implementation
        yield
    finally:
        config._attn_implementation = chosen
