"""Runs TRL's head on a plan.

TRL's trainers call the backbone, and then an autograd function of their own for each token's log-probability. On a CPU
that takes as long as the backbone. So we put a dispatcher in its place, which leaves to it all that is not ours.
"""

import inspect
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from executorch_go import _fork
from executorch_go._hf.planned import wanted
from executorch_go._hf.planned.eager import Fallback
from executorch_go._hf.planned.graphs import Call, Graphs, UnservedError
from executorch_go._native.messages import BatchShape

_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
# The arguments that we compute with, and what the function returns, in order. Any other argument must be None.
_ARGUMENTS = {*"hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs".split()}
_RESULTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs")
_BOUNDS = BatchShape(rows=1, length=2**24)


class Head:
    def __init__(
        self, model: transformers.PreTrainedModel, graphs: Graphs, lock: _fork.ProcessLock, fallback: Fallback
    ) -> None:
        self._model = model
        self._graphs = graphs
        self._lock = lock
        self._fallback = fallback

    def offer(self) -> None:
        """Has TRL ask this head first, if TRL is in use."""
        module = sys.modules.get(_MODULE)
        function = getattr(module, _FUNCTION, None)
        if isinstance(function, type):
            function = _Dispatcher(function)
            setattr(module, _FUNCTION, function)
        if isinstance(function, _Dispatcher):
            function.heads.add(self)

    def owns(self, weight: object) -> bool:
        """A head that is itself trained stays TRL's: its gradient is no sum of one for each token."""
        head = self._model.get_output_embeddings()
        return getattr(head, "weight", None) is weight and not any(each.requires_grad for each in head.parameters())

    def run(self, theirs: Any, given: dict[str, Any]) -> tuple[Tensor | None, ...]:
        scored = _scored_among(len(given["hidden"])) if _is_plain(given) else None
        if scored is None:
            return self._run(theirs, given)
        results = self._run(theirs, given | {name: given[name][scored] for name in ("hidden", "targets")})
        return tuple(
            each if each is None else each.new_zeros(len(scored)).masked_scatter(scored, each) for each in results
        )

    def _run(self, theirs: Any, given: dict[str, Any]) -> tuple[Tensor | None, ...]:
        try:
            with self._lock.get():
                return self._planned(theirs, given)
        except UnservedError as unserved:
            reason = str(unserved)
        with self._fallback.running("TRL's head", reason):
            return theirs.apply(*given.values())  # type: ignore[no-any-return]

    def _planned(self, theirs: Any, given: dict[str, Any]) -> tuple[Tensor | None, ...]:
        if not _is_plain(given):
            raise UnservedError("this release of TRL asks more of its head than a plan has")
        hidden, weight, bias = given["hidden"], given["weight"], given["bias"]
        if len(hidden) < 2:
            raise UnservedError("it has fewer than two tokens")
        options = tuple(given[name] for name in ("logit_scale", "final_logit_softcapping", "temperature"))
        names = [name for name in _RESULTS if name == "log_probs" or name in given["outputs"]]

        def compute(hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
            logits = nn.functional.linear(hidden.flatten(0, 1), _like(weight, hidden), _like(bias, hidden))
            return _statistics(_scaled(logits.float(), *options), targets.flatten(), names)

        def otherwise(gradients: Sequence[Tensor | None]) -> Sequence[Tensor]:
            with torch.enable_grad(), torch.autocast("cpu", dtype, enabled=is_autocast):
                again = hidden.detach().requires_grad_()
                results = dict(zip(_RESULTS, theirs.apply(*(given | {"hidden": again}).values()), strict=True))
            pairs = [(results[name], each[0]) for name, each in zip(names, gradients, strict=True) if each is not None]
            outputs, seeds = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            return [torch.autograd.grad(outputs, again, seeds)[0][None]]

        dtype, is_autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        inputs = {"hidden": hidden[None], "targets": given["targets"][None]}
        call = Call(compute, inputs, (*options, *names, bias is None), _BOUNDS)
        function, listed, tensors, needs_gradients = self._graphs.prepare(call)
        outputs = function.joint(listed, tensors, otherwise) if needs_gradients else function.results(listed, tensors)
        by_name = dict(zip(names, outputs, strict=True))
        return tuple(by_name[name][0] if name in by_name else None for name in _RESULTS)


def _is_plain(given: dict[str, Any]) -> bool:
    unknown = [name for name, value in given.items() if name not in _ARGUMENTS and value is not None]
    return not unknown and _ARGUMENTS.issubset(given) and set(given["outputs"]).issubset(_RESULTS[:-1])


def _scored_among(tokens: int) -> Tensor | None:
    """On a CPU, TRL gives its head all tokens, or all but each row's last. None stands for all."""
    scored = wanted.by_trl.get()
    if scored is not None and scored.numel() != tokens:
        scored = scored[..., :-1]
    return scored.flatten() if scored is not None and scored.numel() == tokens and 1 < scored.sum() < tokens else None


def _like(weight: Tensor | None, hidden: Tensor) -> Any:
    return weight if weight is None or torch.is_autocast_enabled("cpu") else weight.to(hidden.dtype)


def _scaled(logits: Tensor, scale: float, cap: float | None, temperature: float) -> Tensor:
    logits = logits if scale == 1 else logits * scale
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    return logits if temperature == 1 else logits / temperature


def _statistics(logits: Tensor, targets: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
    log_probs = logits.log_softmax(-1)
    probs = log_probs.exp()
    known = {
        "log_probs": -nn.functional.nll_loss(log_probs, targets, reduction="none"),
        "entropy": -(probs * log_probs).sum(-1),
        "log_sum_sq_probs": (probs * probs).sum(-1).log(),
        "mean_logits": logits.mean(-1),
        "is_top1": logits.argmax(-1) == targets,
    }
    return {name: known[name][None] for name in names}


class _Dispatcher:
    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self._signature = inspect.signature(theirs.forward)
        self.heads: weakref.WeakSet[Head] = weakref.WeakSet()

    def apply(self, *args: Any) -> Any:
        bound = self._signature.bind(None, *args)
        bound.apply_defaults()
        _, *given = bound.arguments.items()
        head = next((each for each in self.heads if each.owns(dict(given).get("weight"))), None)
        return self._theirs.apply(*args) if head is None else head.run(self._theirs, dict(given))
