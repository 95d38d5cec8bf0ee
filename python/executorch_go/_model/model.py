"""The torch.nn.Module that `load` returns."""

import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from executorch_go._engine.session import Session, require_kernels
from executorch_go._engine.weights import initial_value
from executorch_go._errors import Code, Error
from executorch_go._files import store
from executorch_go._files.datamap import Entry
from executorch_go._files.loaders import Closing, DataPaths, PyDataLoader, source_of, sources_of, whole_number
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Method, Program
from executorch_go._files.source import StrPath, wire_path
from executorch_go._model import adapters, peft, saving, state
from executorch_go._model.autograd import JointStep
from executorch_go._text import printable


def load(
    path: StrPath | PyDataLoader | BytesLike,
    data_path: DataPaths | BytesLike = None,
    *,
    device: str | torch.device = "cpu",
    loss_index: int = 0,
) -> "Model":
    """Loads a training or inference program, checking its data and binding all its methods at once.

    `loss_index` says which user output a joint graph has the gradients of.
    """
    program = Program(source_of(path), sources_of(data_path))
    problems = program.problems(functools.partial(require_kernels, program))
    if problems:
        raise Error("\n".join(map(str, problems)), problems[0].code)
    main = program.main_method()
    if main.trains and not 0 <= whole_number(loss_index, "loss_index") < main.user_outputs:
        raise Error(f"loss_index is {loss_index}, but method {main.name!r} has {main.user_outputs} user outputs")
    return Model(Session(program, device=_usable(device)), loss_index)


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as failure:
        raise Error(f"cannot use device {device!r}: {failure}", Code.NOT_SUPPORTED) from None


class Model(nn.Module, Closing):
    """A loaded program. Its parameters and buffers are the tensors that the program computes with."""

    def __init__(self, session: Session, loss_index: int) -> None:
        super().__init__()
        self._session, self._loss_index = session, loss_index
        self._members = state.prepare_all(session)
        self._blind = state.blind_methods(session.program, self._members)
        with torch.inference_mode(False):
            for name, member in self._members.items():
                tensor = session.weights.live[name] if member.key is None else session.weights.state[member.key]
                if member.trainable:
                    tensor = nn.Parameter(tensor, tensor.is_floating_point() or tensor.is_complex())
                state.attach(self, name, tensor)
        self._adopt_members()
        self._prepare()

    def _adopt_members(self) -> None:
        """Follows `.to()` and `load_state_dict(assign=True)`, which may put other tensors in the module."""
        weights = self._session.weights
        for name, member in self._members.items():
            tensor = state.attached(self, name)
            if tensor is not (weights.live[name] if member.key is None else weights.state[member.key]):
                weights.live.update(dict.fromkeys(member.names, tensor))
                if member.key is not None:
                    weights.state[member.key] = tensor
                self._session.unbind()

    def _prepare(self) -> None:
        """Binds all that a call may need, so that calls work in a forked child."""
        for method in self._session.program.user_methods():
            self._session.prepare(method.name)
            if method.trains:
                self._session.prepare(method.name, user_outputs_only=True)

    def forward(self, *inputs: Any) -> Any:
        """Runs "forward", or the main method if there is no such name."""
        program = self._session.program
        return self.run_method("forward" if "forward" in program.methods else program.main_method().name, inputs)

    def run_method(self, name: str, inputs: Sequence[Any] = ()) -> Any:
        """Returns one user output bare, and several as a tuple."""
        with self._session.using() as program:
            method = program.method(name)
            self._adopt_members()
            if name in self._blind:
                warnings.warn(
                    f"method {name!r} names none of the trained weights, so it runs on the initial ones; "
                    "export it with external_constants to share them",
                    stacklevel=2,
                )
            parameters = [self._session.weights.live[key] for key in method.parameters]
            if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters):
                outputs = self._differentiable(method, inputs, parameters)
            else:
                outputs = self._session.run(name, inputs, user_outputs_only=method.trains)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _differentiable(self, method: Method, inputs: Sequence[Any], parameters: list[Tensor]) -> Any:
        users, count = method.user_outputs, len(parameters)

        def run() -> tuple[list[Any], list[Tensor]]:
            outputs = self._session.run(method.name, inputs, live_from=users + count)
            return outputs[:users], outputs[users : users + count]

        tracked = [x for x in self._session.check_inputs(method.name, inputs) if getattr(x, "requires_grad", False)]
        return JointStep.apply(run, self._loss_index, *parameters, *tracked)  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Model":
        with self._session.using():
            weights = self._session.weights
            dtypes = {tensor.dtype for tensor in [*self.parameters(), *self.buffers()]} or {torch.float32}
            probes = {dtype: fn(torch.empty(0, dtype=dtype, device=weights.device)) for dtype in dtypes}
            if any(probe.dtype is not dtype for dtype, probe in probes.items()):
                raise Error(
                    "a program's dtypes are fixed when it is exported, so it cannot be cast", Code.NOT_SUPPORTED
                )
            device = next(iter(probes.values())).device
            if device.type != "cpu" and self._session.program.delegated:
                raise Error("a program with delegates runs only on the CPU", Code.NOT_SUPPORTED)
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            if device != weights.device:
                weights.move(device)
                self._session.unbind()
            self._adopt_members()
            self._prepare()
        return self

    def reset_state(self, *, parameters: bool = False) -> None:
        """Gives the buffers, and on request the parameters and any adapter, the values that they had when loaded."""
        with self._session.using() as program, torch.no_grad():
            for name, member in self._members.items():
                if parameters or not member.trainable:
                    state.attached(self, name).copy_(initial_value(program, member.slot(self._session)))
            if parameters:
                self._replace_constants({})

    def load_adapter(self, path: StrPath) -> None:
        """Swaps in a .ptd, a .safetensors file or a PEFT folder. If anything does not fit, nothing changes."""
        wire_path(path)
        with self._session.using() as program, torch.inference_mode(False), torch.no_grad():
            if program.delegated:
                raise Error("a delegate holds its own weights, so an adapter cannot be swapped in", Code.NOT_SUPPORTED)
            fitted = adapters.read(program, Path(path))
            for name, tensor in fitted.items():
                if name in self._members:
                    state.attached(self, name).copy_(tensor)
            self._replace_constants({name: tensor for name, tensor in fitted.items() if name not in self._members})

    def _replace_constants(self, tensors: dict[str, Tensor]) -> None:
        weights = self._session.weights
        if tensors or weights.replaced:
            weights.replaced = {name: tensor.to(weights.device) for name, tensor in tensors.items()}
            self._session.unbind()
            self._prepare()

    def _trained(self) -> dict[str, Tensor]:
        """It reads no file, so it works after one was overwritten."""
        parameters = {name: state.attached(self, name) for name, member in self._members.items() if member.trainable}
        return parameters | self._session.weights.replaced

    def save(self, path: StrPath, *, complete: bool = False, target: StrPath | BytesLike | None = None) -> None:
        """Writes the trainable weights, or a loaded adapter, as a .ptd.

        `complete` adds the rest of the data files, for ExecuTorch's runtime, which takes only one.
        `target` is another export of the model, whose keys are used.
        """
        wire_path(path)
        with self._session.lock:
            trained, others = self._trained(), self._untrained() if complete else None
            values: dict[str, Tensor | Entry] = {**(others or {}), **trained}
            if not values:
                raise Error("the model has no trainable weights and no adapter to save", Code.NOT_FOUND)
            if target is not None:
                values = saving.for_target(trained, others, Program(source_of(target)))
            if self._session.is_open():
                saving.refuse_to_destroy(self._session.program, path, values)
            store.save_ptd(values, path)

    def _untrained(self) -> dict[str, Tensor | Entry]:
        with self._session.using() as program:
            live = {
                alias: state.attached(self, name) for name, member in self._members.items() for alias in member.names
            }
            return {**program.entries(), **live}

    def save_peft(self, folder: StrPath, lora_alpha: float, **config: Any) -> None:
        """Writes a folder that PEFT loads. No file states `lora_alpha`, so give the one used at export.

        Further keywords, such as `use_rslora` or `base_model_name_or_path`, go into adapter_config.json.
        """
        wire_path(folder)
        with self._session.lock:
            weights = self._trained()
            if not weights:
                with self._session.using() as program:
                    named = program.main_method().named_tensors
                    entries = {name: program.entry_of(value) for name, value in named.items() if adapters.is_lora(name)}
                    weights = {name: entry.tensor() for name, entry in entries.items() if entry}
            peft.save(weights, Path(folder), lora_alpha, config)

    def close(self) -> None:
        """Releases the files. The parameters stay valid, and can still be saved."""
        self._session.close()

    def __repr__(self) -> str:
        if not self._session.is_open():
            return "Model(closed)"
        program = self._session.program
        trainable, frozen = sum(p.numel() for p in self.parameters()), program.main_method().frozen_elements
        lines = [
            f"  {printable(method.name)}({', '.join(map(str, method.inputs))})"
            f" -> {', '.join(map(str, method.outputs[: method.user_outputs]))}"
            for method in program.user_methods()
        ]
        counts = (
            f"  trainable params: {trainable:,} || frozen params: {frozen:,} || device: {self._session.weights.device}"
        )
        return "\n".join([f"Model({program.name!r}", *lines, counts, ")"])
