"""Records a module in each state in which it is called, and keeps those programs."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from executorch_go import _quiet, _torch_private
from executorch_go._engine.plans.support import require_kernels
from executorch_go._engine.plans.suspended import Ledger
from executorch_go._engine.plans.weights import Weights
from executorch_go._engine.steps.modes import outside_inference_mode
from executorch_go._errors import Error
from executorch_go._files.program import Program
from executorch_go._files.source import BufferSource
from executorch_go._hf.models import architecture, configs
from executorch_go._hf.models.encodings import Packed
from executorch_go._hf.models.stored import as_stored, by_parts, parts_of
from executorch_go._hf.planned.survey import Survey, Surveyor
from executorch_go._model.recorded import RecordedFunction
from executorch_go._native import runtime
from executorch_go._native.messages import BatchShape
from executorch_go._recording.log import Keys, Stored
from executorch_go._recording.step import Input, Step, joint_program

# Each takes memory, and the one that was used longest ago is dropped.
_MOST_KEPT = 4
# Recording takes seconds, so a module that changes with every call is better run in eager.
_MOST_RECORDED = 32
_RESTLESS = f"the model or the kinds of its inputs have changed {_MOST_RECORDED} times"
_MODEST = BatchShape(rows=8, length=2048)


class _OptimizerSteps:
    """A fused optimizer leaves its tensors' versions as they were."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._note)

    def _note(self, *_: object) -> None:
        self.count += 1


_STEPS = _OptimizerSteps()


class UnservedError(Exception):
    """No plan can serve a call. Its text says why."""


@dataclasses.dataclass(frozen=True)
class Call:
    # It takes the inputs by name, and returns its results by name.
    compute: Callable[..., Mapping[str, Tensor]]
    # The first has the batch's rows and length.
    inputs: Mapping[str, Tensor]
    # All else that `compute` depends on, other than the module.
    options: Hashable
    bounds: BatchShape
    waits: bool = False


class Prepared(NamedTuple):
    function: RecordedFunction
    inputs: list[Tensor]
    tensors: Mapping[str, Tensor]
    needs_gradients: bool


class _Situation(NamedTuple):
    # All that the forward pass depends on.
    forward: Hashable
    # The names of the inputs and tensors that get gradients.
    trained: frozenset[str]


class _Recorded(NamedTuple):
    function: RecordedFunction
    bounds: BatchShape


class Graphs:
    """Hold the model's lock."""

    def __init__(
        self,
        module: nn.Module,
        config: transformers.PreTrainedConfig,
        ledger: Ledger,
        *,
        int8: bool,
        without: nn.Module | None = None,
    ) -> None:
        self._module = module
        self._config = config
        self._ledger = ledger
        self._int8 = int8
        self._surveyor = Surveyor(module, without=without)
        self._structures: dict[Hashable, int] = {}
        self._latest: tuple[Survey, int] | None = None
        self._recorded: dict[_Situation, _Recorded] = {}
        self._refused: dict[_Situation, str] = {}
        self._recordings = 0
        # Those of all its graphs without gradients.
        self.forward_operators: set[str] = set()

    def survey(self) -> Survey:
        return self._surveyor.survey()

    def state(self) -> object:
        """It changes with whatever would change a call's result."""
        survey = self.survey()
        versions = [(id(each), _torch_private.version_of(each)) for each in survey.tensors.values()]
        is_trained = survey.has_adapter or any(each.requires_grad for each in survey.tensors.values())
        # A frozen head gives the same in either mode, and after any step.
        return survey.obstacle, versions, is_trained and (survey.has_disabled_layers, survey.structure, _STEPS.count)

    def _number_of(self, survey: Survey) -> int:
        """The same for equal structures, which take too long to compare on each call."""
        if self._latest is None or self._latest[0] is not survey:
            if len(self._structures) > _MOST_RECORDED and tuple(survey.structure) not in self._structures:
                raise UnservedError(_RESTLESS)
            self._latest = survey, self._structures.setdefault(tuple(survey.structure), len(self._structures))
        return self._latest[1]

    def prepare(self, call: Call) -> Prepared:
        """Raises UnservedError."""
        survey = self.survey()
        if survey.obstacle:
            raise UnservedError(survey.obstacle)
        if (
            _torch_private.is_inside_transform()
            or _torch_private.is_inside_forward_ad()
            or _torch_private.is_recording()
        ):
            raise UnservedError("the call is inside a torch.func transform, forward-mode autograd or a trace")
        if _torch_private.is_under_dispatch_mode():
            raise UnservedError("a dispatch mode is watching its operators")
        if not runtime.reachable():
            raise UnservedError("the process was forked")
        everything = {**call.inputs, **survey.tensors}
        if not all(each.is_cpu for each in everything.values()):
            raise UnservedError("the model or its inputs are not on the CPU")
        stored = {name: as_stored(tensor) for name, tensor in by_parts(survey.tensors).items()}
        forms = (
            tuple((each.shape, each.dtype) for each in survey.tensors.values()),
            tuple(map(_identity_of, stored.values())),
        )
        inputs = tuple((name, each.dim(), each.shape[2:], each.dtype) for name, each in call.inputs.items())
        trained = [name for name, each in everything.items() if each.requires_grad] if torch.is_grad_enabled() else []
        situation = _Situation(
            (self._number_of(survey), forms, inputs, call.options, _autocast_dtype()), frozenset(trained)
        )

        function, bounds = self._recorded_for(situation, call, survey)
        rows, length = next(iter(call.inputs.values())).shape[:2]
        if rows > bounds.rows or length > bounds.length:
            raise UnservedError(f"its plan takes up to {bounds.rows} rows of {bounds.length} tokens")
        lent = {name: each for name, each in stored.items() if isinstance(each, Tensor)}
        zeros = {name: torch.zeros_like(lent[name]) for name in survey.turned_off}
        # A merged adapter's weights are not read.
        needs_gradients = bool(trained) and (function.has_parameters or not call.inputs.keys().isdisjoint(trained))
        return Prepared(function, list(call.inputs.values()), lent | zeros, needs_gradients)

    def _recorded_for(self, situation: _Situation, call: Call, survey: Survey) -> _Recorded:
        if not situation.trained:
            # A graph with gradients also has a plan without.
            situation = next((each for each in self._recorded if each.forward == situation.forward), situation)
        if situation in self._refused:
            raise UnservedError(self._refused[situation])
        recorded = self._recorded.pop(situation, None)
        if recorded is None:
            if self._recordings >= _MOST_RECORDED:
                raise UnservedError(_RESTLESS)
            self._recordings += 1
            try:
                recorded = self._record(call, survey, situation.trained)
            except Error as failure:
                self._refused[situation] = str(failure)
                raise UnservedError(str(failure)) from None
        self._recorded[situation] = recorded
        if len(self._recorded) > _MOST_KEPT:
            del self._recorded[next(iter(self._recorded))]
        return recorded

    def _record(self, call: Call, survey: Survey, trained: frozenset[str]) -> _Recorded:
        # A tensor that has several names goes by its first.
        names = {tensor: name for name, tensor in reversed(by_parts(survey.tensors).items())}
        stored = {tensor: as_stored(tensor) for tensor in names}
        packed = {tensor: each for tensor, each in stored.items() if isinstance(each, Packed)}
        keys = {
            tensor: Stored(packed[tensor].key if tensor in packed else name, stored[tensor].dtype)
            for tensor, name in names.items()
        }
        inputs = {
            name: Input(each.dtype, tuple(each.shape[2:]) if each.dim() else None, requires_grad=name in trained)
            for name, each in call.inputs.items()
        }
        step = Step(
            compute=call.compute,
            inputs=inputs,
            module=self._module,
            keys=Keys(keys, weights=names, parts_of=parts_of),
            trained=[tensor for tensor, name in names.items() if name in trained],
            waits=call.waits,
            thresholds=configs.thresholds(self._config),
        )
        with _while_recording(self._module, survey):
            contents, bounds = _within_best_bounds(step, call.bounds)
        program = Program(
            BufferSource(contents, type(self._module).__name__), list({each.source for each in packed.values()})
        )
        require_kernels(program, program.main_method())
        if not trained:
            self.forward_operators.update(program.main_method().operators)
        lent = [name for tensor, name in names.items() if tensor not in packed]
        weights = Weights(torch.device("cpu"), ledger=self._ledger, int8=self._int8)
        return _Recorded(RecordedFunction(program, weights, lent, step.keys.literals), bounds)


def _identity_of(stored: Tensor | Packed) -> Hashable:
    return (stored.source, stored.key) if isinstance(stored, Packed) else stored.dtype


def _autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def _within_best_bounds(step: Step, generous: BatchShape) -> tuple[bytes, BatchShape]:
    modest = BatchShape(min(generous.rows, _MODEST.rows), min(generous.length, _MODEST.length))
    with contextlib.suppress(Error):
        return joint_program(step, generous), generous
    return joint_program(step, modest), modest


class _Never:
    """OPT and its kin draw a number for each layer, and skip the layer if that is under a rate of 0."""

    def __gt__(self, _: object) -> bool:
        return False


def checkpointed_layers(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if getattr(each, "gradient_checkpointing", False)]


@contextlib.contextmanager
def without_checkpointing(module: nn.Module) -> Iterator[None]:
    layers = checkpointed_layers(module)
    try:
        for layer in layers:
            layer.gradient_checkpointing = False
        yield
    finally:
        for layer in layers:
            layer.gradient_checkpointing = True


@contextlib.contextmanager
def _while_recording(module: nn.Module, survey: Survey) -> Iterator[None]:
    """Turns off what would only be in the way."""
    with contextlib.ExitStack() as undo:

        def assign(owner: Any, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        architecture.fix_rotary_tables(module, assign)
        for each in module.modules():
            if getattr(each, "layerdrop", None) == 0:
                assign(each, "layerdrop", _Never())
        for layer in set(survey.turned_off.values()):
            assign(layer, "_disable_adapters", False)
        # Its cache would carry one recording's conversions of the parameters into the next.
        dtype = _autocast_dtype()
        autocast = torch.autocast("cpu", dtype or torch.bfloat16, enabled=dtype is not None, cache_enabled=False)
        # The caller's hooks, such as those of checkpointing, must not get a recording's tensors.
        unhooked = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved)
        with without_checkpointing(module), outside_inference_mode(), autocast, unhooked, _quiet.without_logs():
            yield
