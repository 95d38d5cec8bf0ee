"""Runs a program once, repeatably, so that its results can be compared."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from executorch_go._compat.module import ExecuTorchModule
from executorch_go._compat.training import TrainingModule
from executorch_go._engine.inputs.checks import listed
from executorch_go._engine.inputs.foreign import is_array
from executorch_go._engine.session import Session
from executorch_go._errors import BadTypeError
from executorch_go._files.loaders import DataPaths
from executorch_go._files.program import open_program, output_names
from executorch_go._files.source import StrPath
from executorch_go._model.model import Model
from executorch_go._native.messages import Method
from executorch_go._torch_private import tree_leaves

Runnable: TypeAlias = StrPath | bytes | Model | ExecuTorchModule | TrainingModule
Result = TypeVar("Result")


def session_of(program: Runnable, data: DataPaths) -> Session:
    loaded = program.model if isinstance(program, TrainingModule) else program
    if not isinstance(loaded, Model | ExecuTorchModule):
        return Session(open_program(loaded, data))
    if data is not None:
        raise BadTypeError("a module that is loaded already takes no data")
    if isinstance(loaded, Model):
        with loaded._session.lock:
            loaded._lend_members()
    return loaded._session


def as_list(inputs: Any) -> list[Any]:
    return listed(inputs, "the program") if is_array(inputs) else list(inputs)


def _copy_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def with_fixed_seed(work: Callable[[], Result], devices: Iterable[torch.device]) -> Result:
    """Seeds the generators of the CPU and of any GPUs among the devices, and then puts them back as they were."""
    gpus = {device.index for device in devices if device.type == "cuda"}
    generators = [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(0)
        return work()
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def results_of(session: Session, name: str, inputs: list[Any]) -> dict[str, Any]:
    """Random operators get a fixed seed, and inputs are not changed."""
    method = session.program.method(name)
    copies = [_copy_of(x) for x in tree_leaves(inputs)]
    return by_name(method, with_fixed_seed(lambda: session.run(name, copies), [session.weights.device]))


def by_name(method: Method, outputs: Sequence[Any]) -> dict[str, Any]:
    """The user outputs and the gradients."""
    return dict(zip(output_names(method), outputs[: method.first_parameter], strict=False))
