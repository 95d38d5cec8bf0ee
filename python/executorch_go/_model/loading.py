"""`load`, which makes a Model of some files."""

from collections.abc import Sequence

import torch

from executorch_go._engine.budget import checked_limit
from executorch_go._engine.session import Session
from executorch_go._engine.weights import Weights
from executorch_go._errors import Code, Error
from executorch_go._files.exports import ExportFolder, export_at
from executorch_go._files.loaders import DataPaths, PyDataLoader, items_of, whole_number
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Program, open_program
from executorch_go._files.source import StrPath
from executorch_go._model.causal_lm import CausalLM
from executorch_go._model.model import Model
from executorch_go._native.messages import ExportSettings


def load(
    path: StrPath | PyDataLoader | BytesLike,
    data_path: DataPaths | BytesLike = None,
    *,
    device: str | torch.device = "cpu",
    loss_index: int = 0,
    cuda_graphs: bool = False,
    memory_limit: int | str | None = None,
) -> Model:
    """Loads a program or an export's folder, checking its data and binding all its methods at once.

    With an export's folder, `data_path` is needed only to say where its checkpoint has moved.
    `loss_index` says which user output a joint graph has the gradients of.
    With `cuda_graphs`, a static method on a GPU is captured at its second call, and replayed from then on.
    `memory_limit`, in bytes or as a string such as "2GiB", bounds the private memory of the model and a call, which
    computes part of its forward pass again to fit. By default it is a share of what is available at each call.
    """
    limit = checked_limit(memory_limit)
    export = export_at(path)
    if export is None:
        program, settings = open_program(path, data_path), None
    else:
        program, settings = _open_export(export, items_of(data_path))
    if limit and program.delegated:
        raise Error("ExecuTorch's runtime runs a program with delegates, and takes no memory_limit", Code.NOT_SUPPORTED)
    weights = Weights(_usable(device), cuda_graphs=cuda_graphs, memory_limit=limit)
    _require_a_loss(program, loss_index)
    session = Session(program, weights=weights, checks_shapes=settings is not None)
    return Model(session, loss_index) if settings is None else CausalLM(session, settings)


def _open_export(export: ExportFolder, base: Sequence[object]) -> tuple[Program, ExportSettings]:
    data, settings = export.data_over(base)
    try:
        program = open_program(export.program, data)
        program.check_data(program.methods.values())
    except Error as failure:
        is_no_base = base and not export.compare(base).found
        advice = "\nIts data must be that checkpoint. Trained weights go to load_adapter" if is_no_base else ""
        origin = f"{export.path!r} was exported from {export.settings.base.name!r}"
        raise Error(f"{origin}, and {failure}{advice}", failure.code) from None
    return program, settings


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
