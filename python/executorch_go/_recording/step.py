"""Records a training step at the shapes that Go asks for, and has Go write the joint graph."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from executorch_go import _torch_private
from executorch_go._errors import Code, Error
from executorch_go._native import go
from executorch_go._native.messages import BatchShape, Recording, Sample
from executorch_go._native.runtime import Handle
from executorch_go._recording.calls import Calls
from executorch_go._recording.graph import Graph
from executorch_go._recording.log import Keys, Log, Modules
from executorch_go._recording.traced import Form, UnrecordableError
from executorch_go._text import summary_of


def joint_program(
    module: nn.Module, inputs: Sequence[str], keys: Keys, bounds: BatchShape, thresholds: list[int]
) -> bytes:
    """The module takes tensors of tokens, all of one shape, under the names in `inputs`, and returns its loss.

    `thresholds` are lengths at which it might change its ways.
    """
    tracer, modules = Handle(), Modules()
    go.new_tracer(tracer, bounds, thresholds)
    with _torch_private.as_if_exporting(), torch.autograd.set_detect_anomaly(False), modules.following(module):
        while sample := go.next_sample(tracer):
            with _naming_the_module(modules, sample.shape):
                recording = _record(module, inputs, sample, Log(keys, modules))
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


def _record(module: nn.Module, inputs: Sequence[str], sample: Sample, log: Log) -> Recording:
    graph, calls = Graph(log, {}), Calls(log)
    tokens = Form((sample.shape.rows, sample.shape.length), (sample.shape.length, 1), torch.int64)
    batch = {name: graph.declare("input", name, tokens) for name in inputs}
    trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
    for parameter in trained.values():
        graph.traced(parameter)

    with graph:
        with calls:
            loss = module(**batch)
        outputs = [loss, *_gradients(loss, trained)] if sample.with_graph else []
    values = [graph.value_of(graph.traced(each)) for each in outputs]
    graph.close()
    return Recording(
        operations=log.operations,
        modules=log.modules.names,
        calls=calls.steps,
        comparisons=calls.comparisons.made,
        graph=graph.steps if sample.with_graph else [],
        outputs=values,
    )


def _gradients(loss: Tensor, trained: dict[str, nn.Parameter]) -> Sequence[Tensor]:
    gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
    for name, gradient in zip(trained, gradients, strict=True):
        if gradient is None:
            raise Error(f"its loss does not depend on {name!r}; leave that module out of the targets")
    return gradients
