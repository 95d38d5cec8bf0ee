"""`load`, which makes a Model of some files."""

from collections.abc import Sequence
from typing import Literal

import torch

from executorch_go import _planning
from executorch_go._engine.memory.budget import checked_limit
from executorch_go._engine.plans.suspended import Ledger
from executorch_go._engine.plans.weights import Weights
from executorch_go._engine.session import Session
from executorch_go._errors import Code, Error
from executorch_go._files.exports import ExportFolder, UsedBase, export_at
from executorch_go._files.loaders import DataPaths, PyDataLoader, items_of, whole_number
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Program, open_program
from executorch_go._files.source import StrPath
from executorch_go._hf.causal_lm import CausalLM
from executorch_go._model.model import Model


def load(
    path: StrPath | PyDataLoader | BytesLike,
    data_path: DataPaths | BytesLike = None,
    *,
    device: str | torch.device = "cpu",
    loss_index: int = 0,
    cuda_graphs: bool = False,
    memory_limit: int | str | None = None,
    precision: Literal["int8"] | None = None,
) -> Model:
    """Loads a program as a `torch.nn.Module`.

    The files are mapped into memory, so frozen weights are not copied. The program and its data are checked, and all
    methods are made ready, before it returns.

    Args:
        path: A folder that `export` made, or a `.pte` file as a path, a loader or its contents.
        data_path: The program's data files: a path, a loader, a buffer or a list of them. A path may name a `.ptd`
            file, a `.safetensors` file or a checkpoint's folder. An export needs this only to say where its base is
            now, or to use another on purpose. Give trained weights to `Model.load_adapter` instead.
        device: The device to run on.
        loss_index: Which of a joint graph's user outputs is the loss that it has the gradients of. The file does not
            record that. The loss of an export is always its first output.
        cuda_graphs: Whether a method with fixed shapes and no branches is captured as a CUDA graph at its second call
            on a GPU, and replayed from then on.
        memory_limit: The most memory that the model and one call may use, in bytes or as a string such as `"2GiB"`.
            torch itself and an optimizer's state do not count. Nor do the mapped weights, each of which is then
            resident only while it is in use. A call that would need more computes parts of its forward pass again. The
            default is a share of the memory that is available at each call.
        precision: With `"int8"`, products with the frozen weights are computed in int8. That is faster, and changes
            the results slightly.

    Returns:
        A `CausalLM` for an export's folder, and a `Model` for any other program.

    Raises:
        Error: If a file cannot be opened or is invalid, or keys, operators or backends that the program needs are
            missing or do not fit. Also if the device cannot be used, `loss_index` or `memory_limit` is invalid, or a
            program with delegates has a joint graph or is given a `memory_limit`. Also if an export's record does not
            describe its graph, or its base has changed and is not given as `data_path`.
        TypeError: If a path, `loss_index` or `memory_limit` has the wrong type.

    Warns:
        UserWarning: If the base that is given is not the one that an export was made with, or int8 gains nothing
            on this processor.
    """
    limit = checked_limit(memory_limit)
    export = export_at(path)
    if export is None:
        program, base = open_program(path, data_path), None
    else:
        program, base = _open_export(export, items_of(data_path))
    if limit and program.delegated:
        raise Error("ExecuTorch's runtime runs a program with delegates, and takes no memory_limit", Code.NOT_SUPPORTED)
    if precision and program.delegated:
        raise Error("ExecuTorch's runtime runs a program with delegates, and takes no precision", Code.NOT_SUPPORTED)
    usable = _usable(device)
    int8 = _planning.wants_int8(precision, usable.type)
    weights = Weights(usable, cuda_graphs=cuda_graphs, ledger=Ledger(limit), int8=int8)
    _require_a_loss(program, loss_index)
    session = Session(program, weights=weights, checks_shapes=base is not None)
    return Model(session, loss_index) if base is None else CausalLM(session, base.settings, base.checksum)


def _open_export(export: ExportFolder, given: Sequence[object]) -> tuple[Program, UsedBase]:
    base = export.base_or(given)
    try:
        program = open_program(export.program, [*export.own_data, *base.data])
        program.check_data(program.methods.values())
    except Error as failure:
        is_no_base = given and not base.has_keys
        advice = "\nIts data must be that checkpoint. Trained weights go to load_adapter" if is_no_base else ""
        origin = f"{export.path!r} was exported from {export.settings.base.name!r}"
        raise Error(f"{origin}, and {failure}{advice}", failure.code) from None
    return program, base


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
