"""The torch.nn.Module that `load` returns."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from executorch_go._engine.plans.support import require_kernels
from executorch_go._engine.plans.weights import initial_value
from executorch_go._engine.session import Session
from executorch_go._engine.steps.modes import keeping_grad_mode, outside_inference_mode, uncompiled
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files import tensors
from executorch_go._files.loaders import Closing
from executorch_go._files.memory import BytesLike
from executorch_go._files.source import StrPath
from executorch_go._model import keywords, members, provenance, transfers
from executorch_go._model.calls import Caller
from executorch_go._native import go
from executorch_go._native.values import in_words
from executorch_go._text import printable

if TYPE_CHECKING:
    from typing_extensions import Self


class Model(nn.Module, Closing):
    """A loaded program as a `torch.nn.Module`. `load` makes one.

    Its parameters and buffers are the tensors that the program computes with, so optimizers, `state_dict` and
    `to(device)` work as usual. Frozen weights stay in their files, and are not among the parameters. Dtypes are fixed
    at export, so a cast such as `half()` raises an `Error`.

    Calls from several threads take turns. A `with` block closes the model at the end.

    Attributes:
        accepts_loss_kwargs (bool): False, which tells transformers' `Trainer` not to pass `num_items_in_batch`.
    """

    # Or transformers' Trainer would take `**named` to mean that a program has an input num_items_in_batch.
    accepts_loss_kwargs = False
    # It reads this when a checkpoint lacks keys.
    _keys_to_ignore_on_save = None
    # In general a backward pass has dropout's scale as a number of its own, which no plan can take out.
    _trains_without_dropout = False

    def __init__(self, session: Session, loss_index: int) -> None:
        super().__init__()
        self._session = session
        self._caller = Caller(session, loss_index, self._trains_without_dropout)
        # Saving needs this after the files are closed or changed.
        self._described = session.as_model()
        self._snapshot: members.Snapshot | None = None
        program = session.program
        alpha = program.constant(go.tables().alpha_method)
        self._provenance = provenance.Provenance(self._described.base, alpha if isinstance(alpha, float) else None)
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
            if mismatch := provenance.base_mismatch(described.base, self._described.base):
                raise Error(
                    f"the files of this model were replaced after it was pickled: {mismatch}",
                    Code.INVALID_EXTERNAL_DATA,
                )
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

    def _prepare(self) -> None:
        with self._session.lock:
            self._lend_members()
            self._caller.ready_runners()

    def train(self, mode: bool = True) -> "Self":
        """Sets training or evaluation mode, which turns dropout on or off.

        A graph keeps the mode that it was exported in for all else, such as batch norm. In evaluation mode, a call that
        would compute as in training is an error.

        Args:
            mode: True for training, and False for evaluation, as `eval()` sets it.

        Returns:
            The model itself.
        """
        return super().train(mode)

    @uncompiled
    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        """Runs the method named `forward`. Call it as `model(...)`.

        A program without that method runs its first joint graph, or else its first method. The loss of a joint graph
        supports `backward()`, which accumulates into the `.grad` of the parameters. No other output can be
        differentiated, and inputs get no gradients.

        Args:
            *inputs: The inputs by position. Tensors are moved to the model's device.
            **named: The inputs that were keyword arguments when the program was exported.

        Returns:
            The user output if there is one, and a tuple if there are several. After a call with keywords, outputs that
            have names come nested as they were at export, and each dict's keys are attributes too, as in
            `model(input_ids=ids, labels=ids).loss`.

        Raises:
            Error: If an operator fails, the call cannot fit in memory, a file has changed since it was loaded, or the
                model is closed. Also if a parameter or a buffer was removed, or replaced by one of another dtype, shape
                or device, or if evaluation mode cannot turn off a step of training.
            TypeError: If an input is missing or surplus, or a keyword is unknown.
            ValueError: If a tensor has the wrong dtype or shape.
        """
        program = self._session.program
        name = "forward" if "forward" in program.methods else program.main_method().name
        return self._call(name, inputs, named) if named else self.run_method(name, inputs)

    @uncompiled
    def run_method(self, name: str, inputs: Sequence[Any] | Mapping[str, Any] = ()) -> Any:
        """Runs any method of the program, in the way that `forward` does. The module's hooks are not run.

        Args:
            name: The name of the method.
            inputs: A list or tuple of the inputs, or a dict of them by name for a call with keywords.

        Returns:
            The user outputs, in the same form as from `forward`.

        Raises:
            Error: If there is no such method, or the weights were trained and the file does not let the method see
                them. Also in the same cases as `forward`.
        """
        return self._call(name, (), inputs) if isinstance(inputs, Mapping) else self._call(name, inputs, None)

    def _call(self, name: str, inputs: Sequence[Any], named: Mapping[str, Any] | None) -> Any:
        with self._session.lock:
            program = self._session.program
            method = program.method(name)
            if named is not None:
                inputs = keywords.flat_inputs(method, inputs, named, program.where(method))
            outputs = self._caller.call(method, inputs, self._lend_members(), training=self.training)
        if named is not None and method.signature.results:
            return keywords.named_outputs(method.signature.results, outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _replicate_for_data_parallel(self) -> "Self":
        raise Error(
            "nn.DataParallel, which Trainer uses when it sees several GPUs, cannot copy a loaded program. Start one "
            "process for each GPU with torchrun, or show it one GPU with CUDA_VISIBLE_DEVICES",
            Code.NOT_SUPPORTED,
        )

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

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._hides_state:
            raise Error(
                "ExecuTorch's runtime holds the buffers of a program with delegates, such as its cache, and does not "
                "give them out, so there is no state dict",
                Code.NOT_SUPPORTED,
            )
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]] |= self._provenance.as_metadata()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *others: Any) -> None:
        self._provenance.require_of_state_dict(local_metadata)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *others)

    def reset_state(self, *, parameters: bool = False) -> None:
        """Gives the buffers, such as a KV cache, the values that they had when the model was loaded.

        Args:
            parameters: Whether to restore the parameters as well, and to drop any adapter that was loaded.

        Raises:
            Error: If the model is closed, or a file has changed since it was loaded.
        """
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

    def load_adapter(self, path: StrPath, *, other_base: bool = False) -> None:
        """Replaces the model's weights by those of an adapter. If anything does not fit, nothing changes.

        Parameters are overwritten in place, so an optimizer keeps working. It also works on an inference program whose
        weights have names. No file is written to.

        Args:
            path: A `.ptd` file, a `.safetensors` file, a PEFT folder, or a checkpoint folder of transformers'
                `Trainer`.
            other_base: Whether to take an adapter that was trained on other frozen weights, such as these before they
                were quantized.

        Raises:
            Error: If the adapter cannot be read, its names or shapes do not fit the program, it records another base,
                or its PEFT configuration has an unknown field or asks for something that the program does not compute.
                Also if the model is closed, or one of its files has changed.

        Warns:
            UserWarning: If the adapter has another LoRA scale than the program, and its `lora_B` weights are rescaled
                to make up for that.
        """
        with self._session.lock:
            program = self._session.usable_program()
            self._describe_again()
            fitted = transfers.read_adapter(
                program, self._described.record, path, self._provenance.base, bool(other_base)
            )
            names = [member.name for member in self._described.members if member.name in fitted]
            for_members = {name: fitted.pop(name) for name in names}
            with outside_inference_mode():
                constants = {name: tensor.to(self._session.weights.device) for name, tensor in fitted.items()}
            self._set_weights(for_members, constants)

    def _set_weights(self, for_members: Mapping[str, Tensor], adapter: Mapping[str, Tensor]) -> None:
        held = members.Snapshot(self, (each for each in self._described.members if each.name in for_members)).by_name
        targets = [held[name].detach() for name in for_members]
        self._session.weights.set_adapter(adapter, targets, list(for_members.values()))
        self._caller.ready_runners()

    def save(self, path: StrPath, *, complete: bool = False, target: StrPath | BytesLike | None = None) -> None:
        """Writes the trainable weights, and any adapter that was loaded, as a `.ptd` file.

        `load_adapter` reads the result. If saving fails, any old file at the path is left whole.

        Args:
            path: The file to write.
            complete: Whether to add all other keys of the model's data files. ExecuTorch's Python runtime needs that,
                since it takes only one data file.
            target: Another program of the same model, such as one for inference, as a path or its contents. The weights
                are saved under the keys that it reads.

        Raises:
            Error: If there is nothing to save, the weights do not fit the target, or the file cannot be written. Also
                if the path holds a program, or a data file with keys that the model needs and the new file would lack.
                With `complete`, the model must be open and its files unchanged.
        """
        self._saver().save(path, complete, target)

    def _saver(self) -> transfers.Saver:
        return transfers.Saver(self, self._session, self._described, self._provenance)

    def _known_peft_config(self) -> dict[str, Any]:
        """What an export or a shipped program recorded of its adapter."""
        return {"lora_alpha": self._provenance.alpha} if self._provenance.alpha else {}

    def save_peft(
        self, folder: StrPath, lora_alpha: float | None = None, *, submodule: str = "", **config: Any
    ) -> None:
        """Writes the LoRA weights as a folder that PEFT loads as the same model.

        Args:
            folder: The folder for `adapter_model.safetensors` and `adapter_config.json`. It is created if it does not
                exist.
            lora_alpha: The alpha that the program was exported with. It can be left out for a model from `export` or
                `ship`, which record it.
            submodule: For LoRA that PEFT did not add, the attribute of the exported module that PEFT will wrap. Give it
                if the exported module was a wrapper, such as one that adds the loss.
            **config: Further fields of `adapter_config.json`, such as `use_rslora`.

        Raises:
            Error: If `lora_alpha` is not a positive number, PEFT could not compute the same model from these weights
                and fields, or the files cannot be written.
            TypeError: If `lora_alpha` is needed and missing, `submodule` is not a string, or a field cannot be written
                as JSON.

        Warns:
            UserWarning: If the weights are rescaled to suit the configuration, or the base is quantized.
        """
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
        self._saver().save_peft(folder, known | config | {"lora_alpha": lora_alpha}, submodule=submodule)

    def as_peft(self) -> Any:
        """Always raises, since only a `CausalLM` knows the checkpoint that a PEFT model needs. Use `save_peft`.

        Raises:
            Error: Always, unless the model is a `CausalLM`.
        """
        raise Error(
            "as_peft needs a model that was loaded from an export's folder; for another, use save_peft",
            Code.NOT_SUPPORTED,
        )

    def close(self) -> None:
        """Releases the files, once any running call has ended. The parameters stay valid, and can still be saved."""
        self._session.close()
        self._snapshot = None

    def __repr__(self) -> str:
        if not self._session.is_open():
            return "Model(closed)"
        program = self._session.program
        lines = [f"Model({program.name!r}"]
        for method in program.user_methods():
            inputs = ", ".join(map(in_words, method.inputs))
            outputs = ", ".join(map(in_words, method.outputs[: method.user_outputs]))
            lines.append(f"  {printable(method.name)}({inputs}) -> {outputs}")
        trainable = sum(parameter.numel() for parameter in self.parameters())
        frozen = program.main_method().frozen_elements
        device = self._session.weights.device
        lines.append(f"  trainable params: {trainable:,} || frozen params: {frozen:,} || device: {device}")
        return "\n".join([*lines, ")"])
