"""Moves weights between a model and files. Go says which go where, and this reads, converts and writes them."""

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from executorch_go._caller import stacklevel_of_user
from executorch_go._engine.session import Session
from executorch_go._engine.steps.modes import outside_inference_mode
from executorch_go._errors import BadTypeError
from executorch_go._files import datamap, drafts, store, tensors
from executorch_go._files.datamap import Entry
from executorch_go._files.loaders import source_of
from executorch_go._files.program import Program, attribute_named
from executorch_go._files.source import FileSource, StrPath, expanded, wire_path
from executorch_go._layout import TensorLayout
from executorch_go._model.members import Snapshot
from executorch_go._model.provenance import Provenance
from executorch_go._native import go, messages


def read_adapter(
    program: Program, record: str, path: StrPath, base: messages.Base, other_base: bool
) -> dict[str, Tensor]:
    """Returns private tensors under the program's names, in its dtypes and dim orders."""
    given_path = os.fsencode(Path(expanded(path)))
    sources = [FileSource(os.fsdecode(go.locate_adapter(given_path)))]
    adapter = datamap.open_map(sources)
    transfers = go.fit_adapter(program.handle, program.data_map(), adapter, record, given_path, base, other_base)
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


@dataclasses.dataclass(frozen=True)
class Saver:
    """Writes a model's weights. Those that were trained need no file, so they outlast its files and `close`."""

    root: nn.Module
    session: Session
    described: messages.Model
    provenance: Provenance

    def save(self, path: StrPath, complete: bool, target: object) -> None:
        with self.session.lock:
            trained = {**self._held(lambda member: member.trainable), **self.session.weights.adapter}
            others = self._all_data() if complete else {}
            other_export = None if target is None else Program(source_of(target))
            request = messages.ModelSaveRequest(
                path=wire_path(path),
                trained=_described(trained),
                complete=bool(complete),
                others=_described(others),
                target=other_export.handle.number if other_export else None,
                alpha=self.provenance.alpha or 0,
                base=self.provenance.base,
            )
            plan = go.plan_save(self.described.record, request)
            available = {**others, **trained}
            values = {weight.key: _laid_out(available[weight.name], weight.layout) for weight in plan.weights}
            if self.provenance.alpha is not None:
                values[go.tables().alpha_key] = torch.tensor(self.provenance.alpha, dtype=torch.float64, device="cpu")
            store.save_file(values, path, "ptd", metadata=plan.metadata)

    def save_peft(
        self, folder: StrPath, options: Mapping[str, Any], *, submodule: str = "", remove: Sequence[str] = ()
    ) -> None:
        try:
            # PEFT keeps some fields as sets.
            text = json.dumps(options, default=sorted, allow_nan=False)
        except (TypeError, ValueError) as failure:
            raise BadTypeError(f"the configuration cannot be written as JSON: {failure}") from None
        with self.session.lock:
            adapter = self.session.weights.adapter
            request = messages.PEFTRequest(_described(adapter), submodule, msgspec.Raw(text), self.provenance.base)
            plan = go.plan_peft(self.described.record, request)
            _warn(plan)

            names = {weight.name for weight in plan.weights}
            live = {**adapter, **self._held(lambda member: member.name in names)}
            values = {}
            for weight in plan.weights:
                tensor = live[weight.name].detach() if weight.name in live else self._frozen(weight.name)
                values[weight.key] = tensor if weight.factor == 1 else tensor * weight.factor
            with drafts.Draft(folder) as draft:
                store.save_file(values, draft.path / plan.weights_file, "safetensors", metadata=plan.metadata)
                store.write_bytes(plan.config.encode(), draft.path / plan.config_file)
                draft.publish(last=plan.config_file, remove=remove)

    def _held(self, chosen: Callable[[messages.Member], object]) -> Mapping[str, Tensor]:
        """The tensors that the modules now hold for some members, on any device."""
        return Snapshot(self.root, filter(chosen, self.described.members)).by_name

    def _all_data(self) -> Mapping[str, Tensor | Entry]:
        entries, held = self.session.usable_program().entries(), self._held(lambda member: member.aliases)
        return entries | {alias: held[member.name] for member in self.described.members for alias in member.aliases}

    def _frozen(self, name: str) -> Tensor:
        program = self.session.usable_program()
        declared = attribute_named(program.main_method(), name)
        entry = program.entry_of(declared) if declared else None
        assert entry is not None
        return entry.tensor()


def _laid_out(value: Tensor | Entry, layout: TensorLayout | None) -> Tensor | Entry:
    if layout is None:
        return value
    return tensors.dense(value.tensor() if isinstance(value, Entry) else value, layout.dim_order)


def _described(values: Mapping[str, Tensor | Entry]) -> list[messages.Named]:
    return [
        messages.Named(name, value.layout if isinstance(value, Entry) else tensors.layout_of(value))
        for name, value in values.items()
    ]


def _warn(transfers: messages.Transfers) -> None:
    for warning in transfers.warnings:
        warnings.warn(warning, stacklevel=stacklevel_of_user())
