"""A recorded program as a function that autograd can differentiate. Its tensors are the caller's, at each call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go import _fork, _torch_private
from executorch_go._engine.plans.suspended import SuspendedCall
from executorch_go._engine.plans.weights import Weights
from executorch_go._engine.session import Session
from executorch_go._errors import Code, Error
from executorch_go._files.program import Program
from executorch_go._native.messages import Variant

_METHOD = "forward"
# Takes the gradients of the results, and gives those of the inputs and parameters.
Backward = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]


class RecordedFunction:
    def __init__(self, program: Program, weights: Weights, lent: Sequence[str], literals: Mapping[str, Tensor]) -> None:
        """`lent` names the tensors that a call is given. Any other is in the program's data, or among the literals."""
        self._session = Session(program, weights=weights, checks_shapes=True, lent=(*lent, *literals))
        self._method = program.method(_METHOD)
        self._literals = literals
        self.has_parameters = bool(self._method.parameters)

    def results(self, inputs: Sequence[Tensor], tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Runs only the forward pass, and keeps nothing."""
        return self._run(inputs, tensors, Variant(user_outputs_only=True))

    def waiting(self, inputs: Sequence[Tensor], tensors: Mapping[str, Tensor]) -> Tensor:
        """The result of a program that waits for its gradient."""
        # The call may have to begin again, and the caller may have reused the inputs' memory by then.
        kept = [each.detach().clone() for each in inputs]
        begin = functools.partial(self._begin, kept, tensors)
        result: Tensor = _Waiting.apply(begin, self._gradients_in, *self._sources(inputs, tensors))  # type: ignore[no-untyped-call]
        return result

    def joint(
        self, inputs: Sequence[Tensor], tensors: Mapping[str, Tensor], otherwise: Backward | None = None
    ) -> tuple[Tensor, ...]:
        """The results of a program that has run both passes. Its first is one number, or one for each token.

        `otherwise` is the backward pass for a loss that depends on a later result.
        """
        outputs = self._run(inputs, tensors, Variant())
        sources = self._sources(inputs, tensors)
        gradients = self._gradients_in(outputs, sources)
        results = outputs[: self._method.first_parameter - len(gradients)]
        return _Joint.apply(results, gradients, otherwise, *sources)  # type: ignore[no-untyped-call, no-any-return]

    def _sources(self, inputs: Sequence[Tensor], tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return [*(each for each in inputs if each.requires_grad), *(tensors[name] for name in self._method.parameters)]

    def _gradients_in(self, outputs: list[Any], sources: Sequence[Tensor]) -> list[Tensor]:
        return outputs[self._method.first_parameter - len(sources) : self._method.first_parameter]

    def _run(self, inputs: Sequence[Tensor], tensors: Mapping[str, Tensor], variant: Variant) -> list[Any]:
        with self._session.lock:
            self._session.weights.lend({**tensors, **self._literals})
            detached = [each.detach() for each in inputs]
            return self._session.run(_METHOD, detached, variant=variant, uncopied_from=0, wide_gradients=True)

    def _begin(self, inputs: Sequence[Tensor], tensors: Mapping[str, Tensor]) -> tuple[SuspendedCall, Tensor]:
        with self._session.lock:
            self._session.weights.lend({**tensors, **self._literals})
            call = self._session.suspended(_METHOD, inputs)
            return call, call.run_forward()


def _begin_backward() -> None:
    _fork.use_one_thread_after_fork()
    if torch.is_grad_enabled():
        raise Error("a plan has no second derivatives, so create_graph=True cannot work", Code.NOT_SUPPORTED)


class _Waiting(torch.autograd.Function):
    """Its node owns the call, so dropping the result frees what the forward pass has kept."""

    @staticmethod
    def forward(ctx: Any, begin: Callable[[], Any], gradients_in: Callable[..., Any], *sources: Tensor) -> Any:
        ctx.begin, ctx.gradients_in = begin, gradients_in
        ctx.random_state = torch.get_rng_state()
        ctx.save_for_backward(*sources)
        ctx.call, result = begin()
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        # This also fails if one has been changed in place, or if the graph was freed.
        sources = ctx.saved_tensors
        _begin_backward()
        call = ctx.call
        # It is not if the graph was retained for this second pass, or the memory limit needed its room.
        if not call.is_waiting:
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(ctx.random_state)
                call, _ = ctx.begin()
        return None, None, *ctx.gradients_in(call.run_backward(gradient), sources)


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, results: list[Tensor], gradients: list[Tensor], otherwise: Backward | None, *_: Tensor
    ) -> Any:
        ctx.otherwise = otherwise
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*gradients)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, scale: Tensor | None, *of_others: Tensor | None) -> Any:
        _begin_backward()
        if any(each is not None for each in of_others):
            return None, None, None, *ctx.otherwise([scale, *of_others])
        # A token's result depends on that token's input alone.
        scaled = [
            None if scale is None else each * scale.reshape(scale.shape + (1,) * (each.dim() - scale.dim()))
            for each in _torch_private.drain_saved_tensors(ctx)
        ]
        return None, None, None, *scaled
