"""`load`, which makes a Model of some files."""

import torch

from executorch_go._engine.session import Session
from executorch_go._engine.weights import Weights
from executorch_go._errors import Code, Error
from executorch_go._files.loaders import DataPaths, PyDataLoader, source_of, sources_of, whole_number
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Program
from executorch_go._files.source import StrPath
from executorch_go._model.model import Model


def load(
    path: StrPath | PyDataLoader | BytesLike,
    data_path: DataPaths | BytesLike = None,
    *,
    device: str | torch.device = "cpu",
    loss_index: int = 0,
    cuda_graphs: bool = False,
) -> Model:
    """Loads a training or inference program, checking its data and binding all its methods at once.

    `loss_index` says which user output a joint graph has the gradients of.
    With `cuda_graphs`, a static method on a GPU is captured at its second call, and replayed from then on.
    """
    program = Program(source_of(path), sources_of(data_path))
    weights = Weights(_usable(device), cuda_graphs=cuda_graphs)
    _require_a_loss(program, loss_index)
    return Model(Session(program, weights=weights), loss_index)


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as failure:
        raise Error(f"cannot use device {device!r}: {failure}", Code.NOT_SUPPORTED) from None


def _require_a_loss(program: Program, loss_index: int) -> None:
    for method in program.user_methods():
        if method.trains and not method.user_outputs:
            raise Error(f"{program.where(method)} has gradients, but no loss", Code.INVALID_PROGRAM)
    main = program.main_method()
    if main.trains and not 0 <= whole_number(loss_index, "loss_index") < main.user_outputs:
        raise Error(f"loss_index is {loss_index}, but method {main.name!r} has {main.user_outputs} user outputs")
