"""The torch.nn.Module that `load` returns."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from executorch_go._engine import no_gradient, operators
from executorch_go._engine.modes import keeping_grad_mode, outside_inference_mode, uncompiled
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
from executorch_go._model import autograd, keywords, members, transfers
from executorch_go._native import go, messages
from executorch_go._text import printable, quoted

if TYPE_CHECKING:
    from typing_extensions import Self


class Model(nn.Module, Closing):
    """A loaded program. Its parameters and buffers are the tensors that the program computes with."""

    # Or transformers' Trainer would take `**named` to mean that a program has an input num_items_in_batch.
    accepts_loss_kwargs = False
    # It reads this when a checkpoint lacks keys.
    _keys_to_ignore_on_save = None
    # Pickles of earlier releases lack these.
    _hides_state = False
    _stated_alpha: object = None

    def __init__(self, session: Session, loss_index: int) -> None:
        super().__init__()
        self._session = session
        self._loss_index = loss_index
        # Saving needs this after the files are closed or changed.
        self._described = session.as_model()
        self._snapshot: members.Snapshot | None = None
        # The methods that have read trained weights with autograd on, but have no gradients to give.
        self._cut_off: set[str] = set()
        self._warned_of_eval = False
        program = session.program
        self._stated_alpha = program.constant(go.tables().alpha_method)
        self._hides_state = program.delegated and any(method.keeps_state for method in program.user_methods())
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
        dropout_choices = {False, self._switches_dropout()}
        for method in self._session.program.user_methods():
            for user_outputs_only, without_dropout in itertools.product({False, method.trains}, dropout_choices):
                self._session.runner(method.name, variant=messages.Variant(user_outputs_only, without_dropout))

    def _switches_dropout(self) -> bool:
        """Whether the program has dropout that a plan can leave out."""
        return False

    def train(self, mode: bool = True) -> "Self":
        """Turns the dropout of an export on or off. Any other program computes the same in both modes."""
        if not mode and not self._warned_of_eval and not self._switches_dropout() and self._session.is_open():
            program = self._session.program
            used = {name for method in program.user_methods() for name in method.operators}
            random = sorted(filter(operators.is_random, used))
            self._warned_of_eval = True
            if random:
                warnings.warn(
                    f"eval() cannot turn off the random steps of {program.name!r}, such as dropout, which were fixed "
                    f"when it was exported: {quoted(random)}",
                    stacklevel=3,
                )
        return super().train(mode)

    @uncompiled
    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        """Runs "forward", or the main method if there is no such name. A keyword call returns outputs by name."""
        program = self._session.program
        name = "forward" if "forward" in program.methods else program.main_method().name
        return self._call(name, inputs, named) if named else self.run_method(name, inputs)

    @uncompiled
    def run_method(self, name: str, inputs: Sequence[Any] | Mapping[str, Any] = ()) -> Any:
        """Returns one user output bare, and several as a tuple. A mapping of inputs makes it a keyword call."""
        return self._call(name, (), inputs) if isinstance(inputs, Mapping) else self._call(name, inputs, None)

    def _call(self, name: str, inputs: Sequence[Any], named: Mapping[str, Any] | None) -> Any:
        with self._session.lock:
            program = self._session.program
            method = program.method(name)
            if named is not None:
                inputs = keywords.flat_inputs(method, inputs, named, program.where(method))
            current = self._lend_members()
            if name in self._described.blind:
                warnings.warn(
                    f"method {name!r} names none of the trained weights, so it runs on the initial ones; "
                    "export it with external_constants to share them",
                    stacklevel=1,
                )
            parameters = [current[parameter] for parameter in method.parameters]
            without_dropout = not self.training and self._switches_dropout()
            if no_gradient.requiring_gradients(parameters):
                outputs = self._run_with_gradients(method, inputs, parameters, without_dropout)
            else:
                outputs = self._session.run(name, inputs, variant=messages.Variant(method.trains, without_dropout))
                self._note_if_cut_off(method, current)
        if named is not None and method.signature.results:
            return keywords.named_outputs(method.signature.results, outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run_with_gradients(
        self, method: messages.Method, inputs: Sequence[Any], parameters: list[Tensor], without_dropout: bool
    ) -> Any:
        where = self._session.program.where(method)
        no_gradient.refuse_transforms(where)
        variant = messages.Variant(without_dropout=without_dropout)
        outputs = self._session.run(method.name, inputs, uncopied_from=method.first_parameter, variant=variant)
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

    def _save_to_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        if self._hides_state:
            raise Error(
                "ExecuTorch's runtime holds the buffers of a program with delegates, such as its cache, and does not "
                "give them out, so there is no state dict",
                Code.NOT_SUPPORTED,
            )
        super()._save_to_state_dict(*arguments, **keywords)

    def reset_state(self, *, parameters: bool = False) -> None:
        """Gives the buffers, and on request the parameters and any adapter, the values that they had when loaded."""
        with self._session.lock:
            sources = self._session.usable_program().sources
            self._describe_again()
            chosen = [member for member in self._described.members if parameters or not member.trainable]
            initial = {member.name: initial_value(member, sources) for member in chosen}
            self._session.reset_delegated()
            self._set_weights(initial, {} if parameters else self._session.weights.adapter)
            for buffer in self.buffers():
                if buffer.grad_fn is not None:
                    buffer.detach_()

    def load_adapter(self, path: StrPath) -> None:
        """Swaps in a .ptd, a .safetensors file or a PEFT folder. If anything does not fit, nothing changes."""
        expanded(path)
        with self._session.lock:
            program = self._session.usable_program()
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
            alpha = self._known_peft_config().get("lora_alpha")
            transfers.save(self._described.record, path, trained, others, other_export, alpha)

    def _known_peft_config(self) -> dict[str, Any]:
        """What an export or a shipped program recorded of its adapter."""
        return {"lora_alpha": self._stated_alpha} if isinstance(self._stated_alpha, float) else {}

    def save_peft(
        self, folder: StrPath, lora_alpha: float | None = None, *, submodule: str = "", **config: Any
    ) -> None:
        """Writes a folder that PEFT loads as the same model, or says why it cannot.

        Give the `lora_alpha` that the program was exported with, unless it was loaded from an export's folder.
        Further keywords, such as `use_rslora`, go into adapter_config.json.
        For LoRA that PEFT did not add, `submodule` is the attribute of the exported module that PEFT will wrap.
        """
        expanded(folder)
        known = self._known_peft_config()
        if "base_model_name_or_path" in config:
            known.pop("revision", None)
        if lora_alpha is None and not known:
            raise BadTypeError("save_peft needs the lora_alpha that the program was exported with")
        lora_alpha = known["lora_alpha"] if lora_alpha is None else lora_alpha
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

            options = known | config | {"lora_alpha": lora_alpha}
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

    def as_peft(self) -> Any:
        """Only the model of an export's folder knows its checkpoint."""
        raise Error(
            "as_peft needs a model that was loaded from an export's folder; for another, use save_peft",
            Code.NOT_SUPPORTED,
        )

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
