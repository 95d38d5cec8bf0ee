"""Runs a language model's head and loss on a plan, which never makes the logits whole."""

import contextvars
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from executorch_go import _torch_private
from executorch_go._caller import stacklevel_of_user
from executorch_go._hf.models import losses
from executorch_go._hf.planned import arguments, backbone, deferred, routers, wanted
from executorch_go._hf.planned.backbone import HIDDEN, Backbone
from executorch_go._hf.planned.forward import Forward, require_only
from executorch_go._hf.planned.graphs import Call, UnservedError
from executorch_go._model.recorded import RecordedFunction

_WHAT = "the head and the loss"
_STALE_PADDING = (
    "this call skipped its padding, and the model has changed since, so its logits are right only for the real tokens. "
    "Later calls will compute the padding too"
)


class _Reached(BaseException):
    """Stops a model's own forward when its backbone has run on a plan."""

    def __init__(self, outputs: ModelOutput) -> None:
        self.outputs = outputs


def _stop(outputs: ModelOutput) -> None:
    raise _Reached(outputs)


class _Returned(NamedTuple):
    """What the model has returned while it was recorded."""

    output_class: Any
    words: int
    logits_dtype: torch.dtype


class _ForLogits(NamedTuple):
    """The backbone's outputs with no token skipped, and what those are differentiated by."""

    outputs: Callable[[], ModelOutput]
    sources: list[Any]


class Head(Forward):
    """The head is whatever the model's own forward does after its backbone, so that runs around a stand-in for one."""

    def __init__(self, below: Backbone) -> None:
        super().__init__(below.model)
        self._backbone = below
        # Whether gradients were on, in calls whose logits were read.
        self._logits_are_read: set[bool] = set()

    @functools.cached_property
    def _returned(self) -> "weakref.WeakKeyDictionary[RecordedFunction, _Returned]":
        return weakref.WeakKeyDictionary()

    def is_unloaded(self) -> bool:
        return self._backbone.is_unloaded()

    def own(self, given: Mapping[str, Any]) -> Any:
        with backbone.given_positions(given.get("position_ids")):
            return super().own(given)

    def run(self, given: dict[str, Any]) -> Any:
        """Without labels there is nothing to fuse."""
        below = self._backbone
        if not isinstance(given.get("labels"), Tensor) or self.is_unloaded():
            return self.own(given)
        with below.lock.get():
            # The model's forward is about to begin twice, which a hook on the backbone would see.
            if any(_torch_private.hooks_of(below.module)):
                below.fallback.say(_WHAT, "the backbone has a hook")
                return self.own(given)
            tokens = None if torch.is_grad_enabled() in self._logits_are_read else wanted.by_the_loss(given)
            again = None if tokens is None else self._backbone_again(given)
            try:
                return self._around(functools.partial(below.serve, tokens=tokens, after_plan=_stop), given)
            except _Reached as reached:
                outputs = reached.outputs

            def with_padding() -> ModelOutput:
                self._logits_are_read.add(torch.is_grad_enabled())
                return (again and again()) or outputs

            sources = [outputs[HIDDEN]] if again is None else [*given.values(), *below.module.parameters()]
            try:
                return self.as_asked(self._planned(outputs, given, _ForLogits(with_padding, sources)), given)
            except UnservedError as unserved:
                reason = str(unserved)
            with below.fallback.running(_WHAT, reason):
                return self._around(functools.partial(below.as_asked, with_padding()), given)

    def _backbone_again(self, given: Mapping[str, Any]) -> Callable[[], ModelOutput | None]:
        """Gives a function that repeats the coming call of the backbone with no token skipped, if it still can."""
        below = self._backbone
        state, kept = below.state(), deferred.copy_of(given)

        def again() -> ModelOutput | None:
            if below.state() == state:
                try:
                    self._around(functools.partial(below.serve, tokens=None, after_plan=_stop), kept)
                except _Reached as reached:
                    return reached.outputs
            warnings.warn(_STALE_PADDING, stacklevel=stacklevel_of_user())
            return None

        return deferred.later(again, "logits", state=lambda: None)

    def _around(self, stand_in: backbone.StandIn, given: Mapping[str, Any]) -> Any:
        context = contextvars.copy_context()
        context.run(backbone.stand_in.set, stand_in)
        return context.run(self.own, given)

    def _planned(self, below: ModelOutput, given: dict[str, Any], for_logits: _ForLogits) -> ModelOutput:
        hidden, graphs = below[HIDDEN], self._backbone.head_graphs
        sorted_out = arguments.sort(given, counts_items=True)
        if "labels" not in sorted_out.inputs:
            raise UnservedError("the labels have another shape than the tokens")
        # Embeddings reach the loss only through the backbone.
        inputs = {HIDDEN: hidden} | {name: each.detach() for name, each in sorted_out.inputs.items()}
        below_class = type(below)
        without_routers = {routers.OPTION: False} if routers.LOGITS in below else {}

        def head(hidden: Tensor, named: Mapping[str, Any]) -> Any:
            stand_in = functools.partial(self._backbone.as_asked, below_class(last_hidden_state=hidden))
            return self._around(stand_in, {**named, **without_routers, "return_dict": True})

        def compute(last_hidden_state: Tensor, **others: Tensor) -> dict[str, Tensor]:
            outputs = head(last_hidden_state, others | sorted_out.for_recording())
            require_only(outputs, ["loss", "logits"])
            notes.append(_Returned(type(outputs), outputs.logits.form.sizes[-1], outputs.logits.dtype))
            return {"loss": outputs.loss}

        notes: list[_Returned] = []
        function, listed, tensors, needs_gradients = graphs.prepare(
            Call(compute, inputs, sorted_out.options, self._backbone.bounds)
        )
        returned = self._returned.setdefault(function, notes[0]) if notes else self._returned[function]
        compute_logits = deferred.later(
            lambda: head(for_logits.outputs()[HIDDEN], given | {"labels": None}).logits, "logits", graphs.state
        )
        loss = (function.joint if needs_gradients else function.results)(listed, tensors)[0]
        others = {name: below[name] for name in below if name != HIDDEN}
        others |= self._with_auxiliary(loss, below, given) if without_routers else {"loss": loss}

        survey = graphs.survey()
        if survey.has_disabled_layers:
            # The adapter would be on again by the time that they are read.
            logits = compute_logits()
        else:
            read = [*for_logits.sources, *survey.tensors.values()]
            sources = list(dict.fromkeys(each for each in read if isinstance(each, Tensor) and each.requires_grad))
            shape = (*hidden.shape[:2], returned.words)
            logits = deferred.DeferredTensor.of(compute_logits, shape, returned.logits_dtype, sources)
        return returned.output_class(logits=logits, **others)

    def _with_auxiliary(self, loss: Tensor, below: ModelOutput, given: Mapping[str, Any]) -> dict[str, Tensor]:
        """The model's own forward adds its routers' loss, in eager. It is given no token, and so makes no logits."""
        no_tokens = type(below)(**{**below, HIDDEN: below[HIDDEN].detach()[:, :0]})
        stand_in = functools.partial(self._backbone.as_asked, no_tokens)
        try:
            with losses.computed_by(self.module, lambda _: loss.clone()):
                outputs = self._around(stand_in, {**given, "return_dict": True})
        except (RuntimeError, ValueError) as failure:
            raise UnservedError("the model adds its routers' loss in a way of its own") from failure
        return {name: value for name, value in outputs.items() if name.endswith("loss")}
