"""The torch.nn.Module that `load` returns."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from executorch_go._engine import no_gradient
from executorch_go._engine.modes import keeping_grad_mode, outside_inference_mode
from executorch_go._engine.session import Session
from executorch_go._engine.support import require_kernels
from executorch_go._engine.weights import initial_value
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files import tensors
from executorch_go._files.datamap import Entry
from executorch_go._files.loaders import Closing, source_of
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Program, attribute_named
from executorch_go._files.source import StrPath, expanded
from executorch_go._model import autograd, members, transfers
from executorch_go._native import messages
from executorch_go._text import printable


class Model(nn.Module, Closing):
    """A loaded program. Its parameters and buffers are the tensors that the program computes with."""

    def __init__(self, session: Session, loss_index: int) -> None:
        super().__init__()
        self._session = session
        self._loss_index = loss_index
        # Saving needs this after the files are closed or changed.
        self._described = session.as_model()
        self._snapshot: members.Snapshot | None = None
        # The methods that have read trained weights with autograd on, but have no gradients to give.
        self._cut_off: set[str] = set()
        with outside_inference_mode():
            for member in self._described.members:
                members.attach(self, member, initial_value(member, session.program.sources, session.weights.device))
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        # The snapshot has the tensors of the last call, which may have been those of a functional_call.
        return super().__getstate__() | {"_snapshot": None}  # type: ignore[no-untyped-call, no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # What fails here, such as an operator that is not registered yet, is tried again by the first call.
        with contextlib.suppress(Error):
            self._prepare()

    def _describe_again(self) -> None:
        """A pickle opens whatever is at its paths, where keys and offsets may differ. Hold the lock."""
        described = self._session.as_model()
        if described is not self._described:
            self._snapshot = None
            self._described = described

    def _lend_members(self) -> Mapping[str, Tensor]:
        """Gives the session the tensors that the modules now hold, and returns them by name. Hold the lock."""
        self._describe_again()
        weights = self._session.weights
        snapshot = self._snapshot
        if snapshot is None or not snapshot.still_holds(self):
            snapshot = members.Snapshot(self, self._described.members)
            snapshot.require_device(weights.device)
            self._snapshot = snapshot
        weights.lend(snapshot.by_key)
        return snapshot.by_name

    def _held(self, chosen: Callable[[messages.Member], object]) -> Mapping[str, Tensor]:
        """The tensors that the modules now hold for some members, on any device. It works after `close`."""
        return members.Snapshot(self, filter(chosen, self._described.members)).by_name

    def _prepare(self) -> None:
        with self._session.lock:
            self._lend_members()
            self._ready_runners()

    def _ready_runners(self) -> None:
        """Readies all that a call may need, so that calls work in a forked child."""
        for method in self._session.program.user_methods():
            self._session.runner(method.name)
            if method.trains:
                self._session.runner(method.name, user_outputs_only=True)

    def forward(self, *inputs: Any) -> Any:
        """Runs "forward", or the main method if there is no such name."""
        program = self._session.program
        return self.run_method("forward" if "forward" in program.methods else program.main_method().name, inputs)

    def run_method(self, name: str, inputs: Sequence[Any] = ()) -> Any:
        """Returns one user output bare, and several as a tuple."""
        with self._session.lock:
            method = self._session.program.method(name)
            current = self._lend_members()
            if name in self._described.blind:
                warnings.warn(
                    f"method {name!r} names none of the trained weights, so it runs on the initial ones; "
                    "export it with external_constants to share them",
                    stacklevel=2,
                )
            parameters = [current[parameter] for parameter in method.parameters]
            if no_gradient.requiring_gradients(parameters):
                outputs = self._run_with_gradients(method, inputs, parameters)
            else:
                outputs = self._session.run(name, inputs, user_outputs_only=method.trains)
                self._note_if_cut_off(method, current)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run_with_gradients(self, method: messages.Method, inputs: Sequence[Any], parameters: list[Tensor]) -> Any:
        where = self._session.program.where(method)
        no_gradient.refuse_transforms(where)
        outputs = self._session.run(method.name, inputs, uncopied_from=method.first_parameter)
        call = autograd.JointCall(method, where, self._loss_index, self._cut_off)
        return autograd.differentiable(call, outputs, parameters)

    def _note_if_cut_off(self, method: messages.Method, current: Mapping[str, Tensor]) -> None:
        if method.trains or not no_gradient.requiring_gradients(current.values()):
            return
        if no_gradient.requiring_gradients(self._session.runner(method.name).state.all):
            self._cut_off.add(method.name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Model":
        with self._session.lock:
            program = self._session.usable_program()
            device = self._destination(fn)
            if device.type != "cpu" and program.delegated:
                raise Error("a program with delegates runs only on the CPU", Code.NOT_SUPPORTED)
            if device != self._session.weights.device:
                for method in program.user_methods():
                    require_kernels(program, method, device.type)
            self._snapshot = None
            keeping_grad_mode(functools.partial(super()._apply, fn, recurse))
            self._session.weights.move(device)
            self._prepare()
        return self

    def _destination(self, fn: Callable[[Tensor], Tensor]) -> torch.device:
        """The device that a function of `_apply` moves tensors to."""
        dtypes = {tensors.dtype_named(member.layout.dtype) for member in self._described.members} or {torch.float32}
        try:
            probes = {dtype: fn(torch.empty(0, dtype=dtype, device=self._session.weights.device)) for dtype in dtypes}
        except NotImplementedError:
            # Nothing is copied off the meta device, but the members may have been assigned real tensors since.
            probes = {dtype: fn(torch.empty(0, dtype=dtype, device="cpu")) for dtype in dtypes}
        if any(probe.dtype is not dtype for dtype, probe in probes.items()):
            raise Error("a program's dtypes are fixed when it is exported, so it cannot be cast", Code.NOT_SUPPORTED)
        return next(iter(probes.values())).device

    def reset_state(self, *, parameters: bool = False) -> None:
        """Gives the buffers, and on request the parameters and any adapter, the values that they had when loaded."""
        with self._session.lock:
            sources = self._session.usable_program().sources
            self._describe_again()
            chosen = [member for member in self._described.members if parameters or not member.trainable]
            initial = {member.name: initial_value(member, sources) for member in chosen}
            self._set_weights(initial, {} if parameters else self._session.weights.adapter)
            for buffer in self.buffers():
                if buffer.grad_fn is not None:
                    buffer.detach_()

    def load_adapter(self, path: StrPath) -> None:
        """Swaps in a .ptd, a .safetensors file or a PEFT folder. If anything does not fit, nothing changes."""
        expanded(path)
        with self._session.lock:
            program = self._session.usable_program()
            if program.delegated:
                raise Error("a delegate holds its own weights, so an adapter cannot be swapped in", Code.NOT_SUPPORTED)
            self._describe_again()
            fitted = transfers.read_adapter(program, self._described.record, path)
            names = [member.name for member in self._described.members if member.name in fitted]
            for_members = {name: fitted.pop(name) for name in names}
            with outside_inference_mode():
                constants = {name: tensor.to(self._session.weights.device) for name, tensor in fitted.items()}
            self._set_weights(for_members, constants)

    def _set_weights(self, for_members: Mapping[str, Tensor], adapter: Mapping[str, Tensor]) -> None:
        held = self._held(lambda member: member.name in for_members)
        targets = [held[name].detach() for name in for_members]
        self._session.weights.set_adapter(adapter, targets, list(for_members.values()))
        self._ready_runners()

    def save(self, path: StrPath, *, complete: bool = False, target: StrPath | BytesLike | None = None) -> None:
        """Writes the trainable weights, or a loaded adapter, as a .ptd.

        `complete` adds the rest of the data files, for ExecuTorch's runtime, which takes only one.
        `target` is another export of the model, whose keys are used.
        """
        expanded(path)
        with self._session.lock:
            # These need no file, so they can be saved after one was overwritten.
            trained = {**self._held(lambda member: member.trainable), **self._session.weights.adapter}
            others: dict[str, Tensor | Entry] | None = None
            if complete:
                others = dict(self._session.usable_program().entries())
                held = self._held(lambda member: member.aliases)
                others |= {alias: held[member.name] for member in self._described.members for alias in member.aliases}
            other_export = None if target is None else Program(source_of(target))
            transfers.save(self._described.record, path, trained, others, other_export)

    def save_peft(self, folder: StrPath, lora_alpha: float, *, submodule: str = "", **config: Any) -> None:
        """Writes a folder that PEFT loads as the same model, or says why it cannot.

        Give the `lora_alpha` of the export. Further keywords, such as `use_rslora`, go into adapter_config.json.
        For LoRA that PEFT did not add, `submodule` is the attribute of the exported module that PEFT will wrap.
        """
        expanded(folder)
        if isinstance(lora_alpha, bool) or not isinstance(lora_alpha, int | float) or not 0 < lora_alpha < math.inf:
            raise Error(f"lora_alpha must be the positive number that the model was exported with, not {lora_alpha!r}")
        if not isinstance(submodule, str):
            raise BadTypeError(f"submodule must be a str, not {type_name(submodule)}")
        with self._session.lock:
            adapter = self._session.weights.adapter
            by_name = {member.name: member for member in self._described.members}

            def weight_named(name: str) -> Tensor:
                if name in by_name:
                    return members.Snapshot(self, [by_name[name]]).by_name[name]
                return adapter[name] if name in adapter else self._frozen_weight(name)

            options = config | {"lora_alpha": lora_alpha}
            transfers.save_peft(
                self._described.record, folder, adapter, weight_named, submodule=submodule, options=options
            )

    def _frozen_weight(self, name: str) -> Tensor:
        program = self._session.usable_program()
        declared = attribute_named(program.main_method(), name)
        assert declared is not None
        entry = program.entry_of(declared)
        assert entry is not None
        return entry.tensor()

    def close(self) -> None:
        """Releases the files. The parameters stay valid, and can still be saved."""
        self._session.close()
        self._snapshot = None

    def __repr__(self) -> str:
        if not self._session.is_open():
            return "Model(closed)"
        program = self._session.program
        lines = [f"Model({program.name!r}"]
        for method in program.user_methods():
            inputs = ", ".join(map(str, method.inputs))
            outputs = ", ".join(map(str, method.outputs[: method.user_outputs]))
            lines.append(f"  {printable(method.name)}({inputs}) -> {outputs}")
        trainable = sum(parameter.numel() for parameter in self.parameters())
        frozen = program.main_method().frozen_elements
        device = self._session.weights.device
        lines.append(f"  trainable params: {trainable:,} || frozen params: {frozen:,} || device: {device}")
        return "\n".join([*lines, ")"])
