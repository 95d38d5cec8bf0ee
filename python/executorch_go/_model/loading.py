"""`load`, which makes a Model of some files."""

import os
import warnings
from collections.abc import Sequence

import msgspec
import torch

from executorch_go._engine.session import Session
from executorch_go._engine.weights import Weights
from executorch_go._errors import Code, Error
from executorch_go._files.exports import ExportFolder, export_at
from executorch_go._files.loaders import DataPaths, PyDataLoader, items_of, whole_number
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Program, open_program
from executorch_go._files.source import StrPath, expanded
from executorch_go._model.causal_lm import CausalLM
from executorch_go._model.model import Model
from executorch_go._native import go
from executorch_go._native.messages import ExportSettings


def load(
    path: StrPath | PyDataLoader | BytesLike,
    data_path: DataPaths | BytesLike = None,
    *,
    device: str | torch.device = "cpu",
    loss_index: int = 0,
    cuda_graphs: bool = False,
) -> Model:
    """Loads a program or an export's folder, checking its data and binding all its methods at once.

    With an export's folder, `data_path` is needed only to say where its checkpoint has moved.
    `loss_index` says which user output a joint graph has the gradients of.
    With `cuda_graphs`, a static method on a GPU is captured at its second call, and replayed from then on.
    """
    export = export_at(path)
    data = items_of(data_path) or ([export.find_base()] if export else [])
    program = open_program(path, data)
    weights = Weights(_usable(device), cuda_graphs=cuda_graphs)
    _require_a_loss(program, loss_index)
    session = Session(program, weights=weights)
    if export is None:
        return Model(session, loss_index)
    return CausalLM(session, _settings_now(export, program, data))


def _settings_now(export: ExportFolder, program: Program, base: Sequence[object]) -> ExportSettings:
    """Checks the base that was found or given, which adapters must then name."""
    recorded = export.settings.base
    try:
        program.check_data(program.methods.values())
    except Error as failure:
        raise Error(f"{export.path!r} was exported from {recorded.name!r}, and {failure}", failure.code) from None
    changed = go.changed_keys(program.data_map(), os.fsencode(export.path))
    if changed:
        warnings.warn(
            f"{len(changed)} weights, such as {changed[0]!r}, differ from those that {export.path!r} was exported "
            f"with. The program still has the configuration of {recorded.name!r}; if this is another model, export it",
            stacklevel=3,
        )
        recorded = msgspec.structs.replace(recorded, hub_name="", revision="")
    if isinstance(base[0], str | os.PathLike) and os.path.isdir(expanded(base[0])):
        recorded = msgspec.structs.replace(recorded, path=os.path.realpath(expanded(base[0])))
    return msgspec.structs.replace(export.settings, base=recorded)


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
