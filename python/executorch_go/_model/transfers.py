"""Moves weights between a model and files. Go says which go where, and this reads, converts and writes them."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from executorch_go._caller import stacklevel_of_user
from executorch_go._engine.steps.modes import outside_inference_mode
from executorch_go._errors import BadTypeError
from executorch_go._files import datamap, drafts, store, tensors
from executorch_go._files.datamap import Entry
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource, StrPath, expanded, wire_path
from executorch_go._native import go, messages


def read_adapter(program: Program, record: str, path: StrPath, base: messages.Base | None) -> dict[str, Tensor]:
    """Returns private tensors under the program's names, in its dtypes and dim orders.

    If a base is given, the adapter must not have been trained on another.
    """
    files = go.locate_adapter(os.fsencode(Path(expanded(path))))
    sources = [FileSource(os.fsdecode(files.weights))]
    adapter = datamap.open_map(sources)
    transfers = go.fit_adapter(
        program.handle, program.data_map(), adapter, record, messages.AdapterRequest(files, base)
    )
    _warn(transfers)

    entries = datamap.entries_of(adapter, sources)
    fitted = {}
    with outside_inference_mode():
        for weight in transfers.weights:
            assert weight.layout is not None
            given = entries[weight.key].tensor()
            scaled = given if weight.factor == 1 else given.double() * weight.factor
            fitted[weight.name] = tensors.allocate(weight.layout).copy_(scaled)
    return fitted


def save(
    record: str,
    path: StrPath,
    trained: Mapping[str, Tensor],
    others: Mapping[str, Tensor | Entry] | None,
    target: Program | None,
    *,
    alpha: float | None,
    base: messages.Base,
) -> None:
    request = messages.ModelSaveRequest(
        path=wire_path(path),
        trained=_described(trained),
        complete=others is not None,
        others=_described(others or {}),
        target=None if target is None else target.handle.number,
        alpha=alpha or 0,
        base=base,
    )
    available = {**(others or {}), **trained}
    values: dict[str, Tensor | Entry] = {}
    plan = go.plan_save(record, request)
    for weight in plan.weights:
        value = available[weight.name]
        if weight.layout is not None:
            value = tensors.dense(value.tensor() if isinstance(value, Entry) else value, weight.layout.dim_order)
        values[weight.key] = value
    if alpha is not None:
        values[go.tables().alpha_key] = torch.tensor(alpha, dtype=torch.float64, device="cpu")
    store.save_file(values, path, "ptd", metadata=plan.metadata)


def save_peft(
    record: str,
    folder: StrPath,
    replaced: Mapping[str, Tensor],
    weight_named: Callable[[str], Tensor],
    *,
    submodule: str,
    options: Mapping[str, Any],
    base: messages.Base,
    remove: Sequence[str],
) -> None:
    try:
        # PEFT keeps some fields as sets.
        text = json.dumps(options, default=sorted, allow_nan=False)
    except (TypeError, ValueError) as failure:
        raise BadTypeError(f"the configuration cannot be written as JSON: {failure}") from None
    plan = go.plan_peft(record, messages.PEFTRequest(_described(replaced), submodule, msgspec.Raw(text), base))
    _warn(plan)

    values = {}
    for weight in plan.weights:
        tensor = weight_named(weight.name).detach()
        values[weight.key] = tensor if weight.factor == 1 else tensor * weight.factor
    with drafts.Draft(folder) as draft:
        store.save_file(values, draft.path / plan.weights_file, "safetensors", metadata=plan.metadata)
        store.write_bytes(plan.config.encode(), draft.path / plan.config_file)
        draft.publish(last=plan.config_file, remove=remove)


def _described(values: Mapping[str, Tensor | Entry]) -> list[messages.Named]:
    return [
        messages.Named(name, value.layout if isinstance(value, Entry) else tensors.layout_of(value))
        for name, value in values.items()
    ]


def _warn(transfers: messages.Transfers) -> None:
    for warning in transfers.warnings:
        warnings.warn(warning, stacklevel=stacklevel_of_user())
