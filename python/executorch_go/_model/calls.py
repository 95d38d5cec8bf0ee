"""Chooses the plan for a call of a model, and joins its outputs to autograd."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go._engine import no_gradient
from executorch_go._engine.plans.weights import initial_value
from executorch_go._engine.session import Session
from executorch_go._errors import Code, Error
from executorch_go._model import autograd
from executorch_go._native.messages import Method, Variant


@dataclasses.dataclass(frozen=True)
class Caller:
    """Hold the session's lock, and lend it the model's tensors first."""

    session: Session
    loss_index: int
    trains_without_dropout: bool

    def ready_runners(self) -> None:
        """Readies all that a call may need, so that calls work in a forked child."""
        modes = self.session.as_model().training_modes
        for method in self.session.program.user_methods():
            for user_outputs_only in {False, method.trains}:
                self.session.runner(method.name, variant=Variant(user_outputs_only))
                with_gradients = method.trains and not user_outputs_only
                if modes[method.name].dropout and self._can_stop_dropout(with_gradients):
                    self.session.runner(method.name, variant=Variant(user_outputs_only, without_dropout=True))

    def call(self, method: Method, inputs: Sequence[Any], current: Mapping[str, Tensor], *, training: bool) -> Any:
        """Returns the user outputs. `current` has the model's tensors by name."""
        where = self.session.program.where(method)
        if method.name in self.session.as_model().blind:
            self._require_untrained(where, current)
        parameters = [current[name] for name in method.parameters]
        with_gradients = bool(no_gradient.requiring_gradients(parameters))
        without_dropout = not training and self._leaves_out_dropout(method, with_gradients)
        variant = Variant(method.trains and not with_gradients, without_dropout)
        if with_gradients:
            no_gradient.refuse_transforms(where)
            outputs = self.session.run(
                method.name, inputs, uncopied_from=method.first_parameter, variant=variant, wide_gradients=True
            )
            return autograd.differentiable(autograd.JointCall(method, where, self.loss_index), outputs, parameters)

        outputs = self.session.run(method.name, inputs, variant=variant)
        if method.trains or not no_gradient.requiring_gradients(current.values()):
            return outputs
        read = self.session.runner(method.name).state.all
        trained = [each for each in no_gradient.requiring_gradients(read) if each.is_leaf]
        return no_gradient.joined_to_weights(outputs, trained, where) if trained else outputs

    def _can_stop_dropout(self, with_gradients: bool) -> bool:
        return not self.session.program.delegated and (self.trains_without_dropout or not with_gradients)

    def _leaves_out_dropout(self, method: Method, with_gradients: bool) -> bool:
        """In evaluation mode. It refuses a call that would compute as in training."""
        mode = self.session.as_model().training_modes[method.name]
        if mode.fixed or (mode.dropout and not self._can_stop_dropout(with_gradients)):
            step = mode.fixed or "has dropout"
            helps = not mode.fixed and self._can_stop_dropout(with_gradients=False)
            remedy = "Call it under torch.no_grad()" if helps else "Export it in evaluation mode too"
            raise Error(
                f"{self.session.program.where(method)} {step}, which eval() cannot turn off in this call. "
                f"{remedy}, or call train() if that step is meant to run",
                Code.NOT_SUPPORTED,
            )
        return mode.dropout

    def _require_untrained(self, where: str, current: Mapping[str, Tensor]) -> None:
        sources = self.session.usable_program().sources
        for member in self.session.as_model().members:
            now = current[member.name]
            if member.trainable and not now.is_meta and not torch.equal(now.cpu(), initial_value(member, sources)):
                raise Error(
                    f"{where} names none of the trained weights, so it would run on the initial ones. "
                    "Export it with external_constants to share them, or call it on a fresh load for the initial model",
                    Code.NOT_SUPPORTED,
                )
