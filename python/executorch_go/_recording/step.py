"""Records a training step at the shapes that Go asks for, and has Go write the joint graph."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from executorch_go import _torch_private
from executorch_go._errors import Code, Error
from executorch_go._native import go
from executorch_go._native.messages import BatchShape, Recording, Sample
from executorch_go._native.runtime import Handle
from executorch_go._recording.calls import Calls, TooManyCallsError
from executorch_go._recording.graph import Graph
from executorch_go._recording.log import Keys, Log, Modules
from executorch_go._recording.traced import Form, UnrecordableError
from executorch_go._text import summary_of

_UNREACHED = -1
_is_recording = contextvars.ContextVar("is_recording", default=False)


class Input(NamedTuple):
    dtype: torch.dtype
    # Those after the rows and the length. It is None for a single number.
    sizes: tuple[int, ...] | None = ()
    requires_grad: bool = False


@dataclasses.dataclass(frozen=True)
class Step:
    """What is to be recorded."""

    # It takes the inputs by name, and returns its results by name. The gradients are those of the first.
    compute: Callable[..., Mapping[str, Tensor]]
    # The first has the batch's rows and length.
    inputs: Mapping[str, Input]
    # Errors name the modules inside it.
    module: nn.Module
    keys: Keys
    trained: Sequence[Tensor]
    # Whether a call is to wait for the first result's gradient. If not, the gradients are those of its sum.
    waits: bool = False
    # Lengths at which it might change its ways.
    thresholds: Sequence[int] = ()


def is_recording() -> bool:
    """Whether this thread is."""
    return _is_recording.get()


def joint_program(step: Step, bounds: BatchShape) -> bytes:
    context = contextvars.copy_context()
    context.run(_is_recording.set, True)
    return context.run(_joint_program, step, bounds)


def _joint_program(step: Step, bounds: BatchShape) -> bytes:
    tracer, modules = Handle(), Modules()
    go.new_tracer(tracer, bounds, list(step.thresholds))
    with _torch_private.as_if_exporting(), torch.autograd.set_detect_anomaly(False), modules.following(step.module):
        # All recordings must make the same calls.
        most_calls = math.inf
        while sample := go.next_sample(tracer):
            log = Log(step.keys, modules)
            calls = Calls(log, most_calls)
            try:
                with _naming_the_module(modules, sample.shape):
                    recording = _record(step, sample, log, calls)
            except TooManyCallsError:
                # Go will say where they begin to differ.
                recording = _only_calls(log, calls)
            most_calls = min(most_calls, len(recording.calls))
            go.add_recording(tracer, recording)
    return go.traced_program(tracer)


@contextlib.contextmanager
def _naming_the_module(modules: Modules, shape: BatchShape) -> Iterator[None]:
    modules.running = [0]
    try:
        yield
    except Error:
        raise
    except Exception as failure:
        name = modules.names[modules.running[-1]]
        who = f"its module {name!r}" if name else "it"
        fails = f"fails on a batch of {shape.rows} x {shape.length} tokens, with {summary_of(failure)}"
        raise Error(
            f"{who} {failure if isinstance(failure, UnrecordableError) else fails}", Code.NOT_SUPPORTED
        ) from failure


def _record(step: Step, sample: Sample, log: Log, calls: Calls) -> Recording:
    graph = Graph(log, {})
    batch = {name: _declared(graph, name, described, sample.shape) for name, described in step.inputs.items()}
    for parameter in step.trained:
        graph.traced(parameter, "parameter")
    differentiated = [each for each in batch.values() if each.requires_grad]
    sources = [*differentiated, *step.trained]

    gradients: Sequence[Tensor | None] = [None] * len(sources)
    with graph, torch.set_grad_enabled(bool(sources)):
        # A file does not say which sizes of its inputs vary, nor that those are the same in all. A reshape does.
        shaped = {name: each.view(each.shape) if each.dim() else each for name, each in batch.items()}
        with calls:
            results = step.compute(**shaped)
        first = next(iter(results.values()))
        if sample.with_graph and first.requires_grad:
            seed = graph.incoming_gradient(first) if step.waits else torch.ones_like(first)
            gradients = torch.autograd.grad(first, sources, seed, allow_unused=True)
    values = [_UNREACHED if each is None else graph.value_of(graph.traced(each)) for each in gradients]
    if sample.with_graph and _UNREACHED in values[: len(differentiated)]:
        raise UnrecordableError("does not use an input that requires a gradient")
    recording = Recording(
        operations=log.operations,
        modules=log.modules.names,
        calls=calls.steps,
        comparisons=calls.comparisons.made,
        results=[graph.value_of(graph.traced(each)) for each in results.values()],
        result_names=list(results),
        input_gradients=values[: len(differentiated)],
        gradients=values[len(differentiated) :],
        graph=graph.steps if sample.with_graph else [],
    )
    graph.close()
    return recording


def _only_calls(log: Log, calls: Calls) -> Recording:
    return Recording(
        operations=log.operations,
        modules=log.modules.names,
        calls=calls.steps,
        comparisons=[],
        results=[],
        result_names=[],
        input_gradients=[],
        gradients=[],
        graph=[],
    )


def _declared(graph: Graph, name: str, described: Input, shape: BatchShape) -> Tensor:
    sizes = () if described.sizes is None else (shape.rows, shape.length, *described.sizes)
    return graph.declare("input", name, Form.dense(sizes, described.dtype)).requires_grad_(described.requires_grad)
