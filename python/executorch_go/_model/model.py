"""The torch.nn.Module that `load` returns."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from executorch_go._engine import no_gradient
from executorch_go._engine.grad_mode import keeping_grad_mode
from executorch_go._engine.runner import where_is
from executorch_go._engine.session import Session, require_kernels
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files import store, tensors
from executorch_go._files.datamap import Entry
from executorch_go._files.loaders import Closing, DataPaths, PyDataLoader, source_of, sources_of, whole_number
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Method, Program
from executorch_go._files.source import StrPath, expanded
from executorch_go._model import adapters, autograd, lora_graph, lora_names, peft, saving, state, tree
from executorch_go._text import printable, quoted


def load(
    path: StrPath | PyDataLoader | BytesLike,
    data_path: DataPaths | BytesLike = None,
    *,
    device: str | torch.device = "cpu",
    loss_index: int = 0,
    cuda_graphs: bool = False,
) -> "Model":
    """Loads a training or inference program, checking its data and binding all its methods at once.

    `loss_index` says which user output a joint graph has the gradients of.
    With `cuda_graphs`, a static method on a GPU is captured at its second call, and replayed from then on.
    """
    program, usable = Program(source_of(path), sources_of(data_path)), _usable(device)
    problems = program.problems(functools.partial(require_kernels, program, device_type=usable.type))
    if problems:
        raise Error("\n".join(map(str, problems)), problems[0].code)
    for method in program.user_methods():
        if method.trains and not method.user_outputs:
            raise Error(f"{where_is(program, method)} has gradients, but no loss", Code.INVALID_PROGRAM)
    main = program.main_method()
    if main.trains and not 0 <= whole_number(loss_index, "loss_index") < main.user_outputs:
        raise Error(f"loss_index is {loss_index}, but method {main.name!r} has {main.user_outputs} user outputs")
    return Model(Session(program, device=usable, cuda_graphs=cuda_graphs), loss_index)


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
        self._cut_off: set[str] = set()
        # Saving needs these after the files are closed or changed.
        main = session.program.main_method()
        self._data_keys = saving.data_keys(session.program)
        self._lora = lora_graph.read(session.program)
        self._frozen = frozenset(name for name, value in main.named_tensors.items() if value.constant)
        self._frozen_adapter = list(adapters.frozen_adapter(main))
        self._trained_buffers = [
            name for name, member in self._members.items() if main.trains and member.is_buffer_of(main)
        ]

        with torch._C._InferenceMode(False):
            for name, member in self._members.items():
                if member.trainable:
                    tensor = session.weights.live[name]
                    tree.attach(self, name, nn.Parameter(tensor, tensor.is_floating_point() or tensor.is_complex()))
                else:
                    tree.attach(self, name, session.weights.state[member.key])
        self._adopt_members()
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        # The session still holds the tensors of the last call, which may have been those of a functional_call.
        with self._session.lock, contextlib.suppress(Error):
            if self._session.is_open():
                self._adopt_members()
        return super().__getstate__()  # type: ignore[no-untyped-call, no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # What fails here, such as an operator that is not registered yet, is tried again by the first call.
        with contextlib.suppress(Error):
            self._prepare()

    def _member(self, name: str) -> Tensor:
        return tree.attached(self, name, self._members[name].layout)

    def _adopt_members(self) -> None:
        """Follows `.to()`, `load_state_dict(assign=True)` and `functional_call`, which put in other tensors."""
        weights = self._session.weights
        for name, member in self._members.items():
            tensor = tree.attached(self, name, member.layout)
            if tensor.device != weights.device:
                raise Error(
                    f"{name!r} is on {tensor.device}, but the model is on {weights.device}; move it all with model.to"
                )
            for alias in member.names:
                weights.live[alias] = tensor
            if not member.trainable:
                weights.state[member.key] = tensor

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
        with self._session.lock:
            program = self._session.usable_program()
            method = program.method(name)
            self._adopt_members()
            if name in self._blind:
                warnings.warn(
                    f"method {name!r} names none of the trained weights, so it runs on the initial ones; "
                    "export it with external_constants to share them",
                    stacklevel=2,
                )
            live = self._session.weights.live
            parameters = {key: live[key] for key in method.parameters}
            if no_gradient.requiring_gradients(list(parameters.values())):
                outputs = self._differentiable(method, inputs, parameters)
            else:
                outputs = self._session.run(name, inputs, user_outputs_only=method.trains)
                if not method.trains and no_gradient.requiring_gradients([live.get(k) for k in method.named_tensors]):
                    self._cut_off.add(name)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _differentiable(self, method: Method, inputs: Sequence[Any], parameters: dict[str, Tensor]) -> Any:
        where = where_is(self._session.program, method)
        no_gradient.refuse_transforms(where)
        outputs = self._session.run(method.name, inputs, live_from=method.user_outputs + len(parameters))
        return autograd.differentiable(autograd.JointCall(where, self._loss_index, self._cut_off), outputs, parameters)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Model":
        with self._session.lock:
            program, weights = self._session.usable_program(), self._session.weights
            device = self._destination(fn)
            moves = device != weights.device
            if device.type != "cpu" and program.delegated:
                raise Error("a program with delegates runs only on the CPU", Code.NOT_SUPPORTED)
            for method in program.user_methods() if moves else ():
                require_kernels(program, method, device.type)
            keeping_grad_mode(functools.partial(super()._apply, fn, recurse))
            if moves:
                self._session.unbind()
                weights.move(device)
            self._adopt_members()
            self._prepare()
        return self

    def _destination(self, fn: Callable[[Tensor], Tensor]) -> torch.device:
        """The device that a function of `_apply` moves tensors to."""
        here = self._session.weights.device
        dtypes = {tensors.dtype_named(member.layout.dtype) for member in self._members.values()} or {torch.float32}
        try:
            probes = {dtype: fn(torch.empty(0, dtype=dtype, device=here)) for dtype in dtypes}
        except NotImplementedError:
            # Nothing is copied off the meta device, but the members may have been assigned real tensors since.
            probes = {dtype: fn(torch.empty(0, dtype=dtype, device="cpu")) for dtype in dtypes}
        if any(probe.dtype is not dtype for dtype, probe in probes.items()):
            raise Error("a program's dtypes are fixed when it is exported, so it cannot be cast", Code.NOT_SUPPORTED)
        return next(iter(probes.values())).device

    def reset_state(self, *, parameters: bool = False) -> None:
        """Gives the buffers, and on request the parameters and any adapter, the values that they had when loaded."""
        with self._session.lock:
            self._session.usable_program()
            initial = {
                name: member.variable(self._session).initial_value()
                for name, member in self._members.items()
                if parameters or not member.trainable
            }
            self._set_weights(initial, {} if parameters else self._session.weights.replaced)
            for buffer in self.buffers():
                if buffer.grad_fn is not None:
                    buffer.detach_()

    def load_adapter(self, path: StrPath) -> None:
        """Swaps in a .ptd, a .safetensors file or a PEFT folder. If anything does not fit, nothing changes."""
        located = Path(expanded(path))
        with self._session.lock:
            program, device = self._session.usable_program(), self._session.weights.device
            if program.delegated:
                raise Error("a delegate holds its own weights, so an adapter cannot be swapped in", Code.NOT_SUPPORTED)
            # Tensors made in inference mode could not be used with autograd outside it.
            with torch._C._InferenceMode(False):
                fitted = adapters.read(program, self._lora, located)
                constants = {name: tensor.to(device) for name, tensor in fitted.items() if name not in self._members}
            self._set_weights({name: tensor for name, tensor in fitted.items() if name in self._members}, constants)

    def _set_weights(self, members: dict[str, Tensor], constants: dict[str, Tensor]) -> None:
        """Copies into members, and replaces the adapter's constants. Ctrl-C leaves all of it done, or none."""
        weights = self._session.weights
        targets, sources = [self._member(name).detach() for name in members], list(members.values())
        if constants is not weights.replaced and (constants or weights.replaced):
            self._session.unbind()
        weights.replaced = constants
        if targets:
            torch._foreach_copy_(targets, sources)
        self._prepare()

    def _trained(self) -> dict[str, Tensor]:
        """It reads no file, so it works after one was overwritten."""
        parameters = {name: self._member(name) for name, member in self._members.items() if member.trainable}
        return parameters | self._session.weights.replaced

    def save(self, path: StrPath, *, complete: bool = False, target: StrPath | BytesLike | None = None) -> None:
        """Writes the trainable weights, or a loaded adapter, as a .ptd.

        `complete` adds the rest of the data files, for ExecuTorch's runtime, which takes only one.
        `target` is another export of the model, whose keys are used.
        """
        expanded(path)
        with self._session.lock:
            trained, others = self._trained(), self._untrained() if complete else None
            values: dict[str, Tensor | Entry] = {**(others or {}), **trained}
            if not values:
                raise Error("the model has no trainable weights and no adapter to save", Code.NOT_FOUND)
            keys = self._data_keys
            if target is not None:
                other_export = Program(source_of(target))
                values = saving.for_target(trained, others, other_export)
                keys |= saving.data_keys(other_export)
            saving.refuse_to_destroy(path, keys - values.keys())
            store.save_ptd(values, path)

    def _untrained(self) -> dict[str, Tensor | Entry]:
        entries = self._session.usable_program().entries()
        live = {alias: self._member(name) for name, member in self._members.items() for alias in member.names}
        return {**entries, **live}

    def save_peft(self, folder: StrPath, lora_alpha: float, *, submodule: str = "", **config: Any) -> None:
        """Writes a folder that PEFT loads as the same model, or says why it cannot.

        Give the `lora_alpha` of the export. Further keywords, such as `use_rslora`, go into adapter_config.json.
        For LoRA that PEFT did not add, `submodule` is the attribute of the exported module that PEFT will wrap.
        """
        located = Path(expanded(folder))
        if not isinstance(submodule, str):
            raise BadTypeError(f"submodule must be a str, not {type_name(submodule)}")
        with self._session.lock:
            weights = self._from_files(self._frozen_adapter) | self._trained()
            root = peft.root_for(weights, submodule)
            weights = self._from_files(peft.biases(config.get("bias"), root, self._frozen)) | weights
            weights |= self._buffers_under(root)
            options = config | {"lora_alpha": lora_alpha}
            peft.save(weights, located, root=root, graph=self._lora, frozen=self._frozen, options=options)

    def _from_files(self, names: Sequence[str]) -> dict[str, Tensor]:
        weights = {}
        for name in names:
            if name not in self._members and name not in self._session.weights.replaced:
                program = self._session.usable_program()
                entry = program.entry_of(program.main_method().named_tensors[name])
                assert entry is not None
                weights[name] = entry.tensor()
        return weights

    def _buffers_under(self, root: str) -> dict[str, Tensor]:
        """What training changes besides the parameters, such as running statistics."""
        is_pefts = bool(lora_names.root_of(root))
        kept = [name for name in self._trained_buffers if is_pefts and name.startswith(root)]
        lost = [name for name in self._trained_buffers if name.startswith(("_state.", root)) and name not in kept]
        if lost:
            warnings.warn(
                f"training changes the buffers {quoted(lost)}, which are not saved. A PEFT folder holds those of a "
                "model from get_peft_model that was exported with emit_mutable_buffer_names",
                stacklevel=3,
            )
        return {name: self._member(name) for name in kept}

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
