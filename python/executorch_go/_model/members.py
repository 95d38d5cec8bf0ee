"""Keeps a model's parameters and buffers in a tree of modules, under the dotted names that a file gives them."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._native.messages import Member
from executorch_go._text import shaped
from executorch_go._torch_private import BUFFERS, CHILDREN, PARAMETERS, tables_of

_traits_of = operator.attrgetter("dtype", "shape", "device")


def attach(root: nn.Module, member: Member, tensor: Tensor) -> None:
    """It bypasses nn.Module's checks, since any name may occur in a file."""
    *path, leaf = member.name.split(".")
    for part in path:
        children, _, _ = tables_of(root)
        root = children.get(part) or children.setdefault(part, nn.Module())
    _, parameters, buffers = tables_of(root)
    if member.trainable:
        parameters[leaf] = nn.Parameter(tensor, requires_grad=tensor.is_floating_point() or tensor.is_complex())
    else:
        buffers[leaf] = tensor


class Snapshot:
    """The tensors that a model's modules hold, which torch or the user may have put there, checked against the program.

    Finding them takes a walk of the tree. Seeing that they are still there does not.
    """

    def __init__(self, root: nn.Module, members: Iterable[Member]) -> None:
        self._root_tables = tables_of(root)
        # Each entry of a dict that the walk went through: the dict, the key and what it held.
        self._holders: list[Any] = []
        self._keys: list[str] = []
        self._held: list[object] = []
        self._seen: set[tuple[int, str]] = set()

        self.by_name: dict[str, Tensor] = {}
        self.by_key: dict[str, Tensor] = {}
        for member in members:
            tensor = self._find(root, member)
            self.by_name[member.name] = tensor
            self.by_key.update(dict.fromkeys(member.keys, tensor))
        self._traits = list(map(_traits_of, self.by_name.values()))

    def still_holds(self, root: nn.Module) -> bool:
        return (
            all(map(operator.is_, tables_of(root), self._root_tables))
            and all(map(operator.is_, map(dict.get, self._holders, self._keys), self._held))
            # `parameter.data = ...` changes these in the same object.
            and list(map(_traits_of, self.by_name.values())) == self._traits
        )

    def require_device(self, device: torch.device) -> None:
        for name, tensor in self.by_name.items():
            if tensor.device != device:
                raise Error(f"{name!r} is on {tensor.device}, but the model is on {device}; move it all with model.to")

    def _look_up(self, root: nn.Module, module: nn.Module, table: str, key: str) -> Any:
        # Holding the root's own attributes would make a cycle, which would keep its files open after `del`.
        holder = vars(module)[table] if module is root else self._entry(vars(module), table)
        return self._entry(holder, key)

    def _entry(self, holder: Mapping[str, Any], key: str) -> Any:
        if (id(holder), key) not in self._seen:
            self._seen.add((id(holder), key))
            self._holders.append(holder)
            self._keys.append(key)
            self._held.append(holder.get(key))
        return holder.get(key)

    def _find(self, root: nn.Module, member: Member) -> Tensor:
        *path, leaf = member.name.split(".")
        module = root
        for part in path:
            module = self._look_up(root, module, CHILDREN, part)
            if module is None:
                raise _absent(member, "which was removed from the model")
        tensor: Tensor | None = self._look_up(root, module, PARAMETERS, leaf)
        if tensor is None:
            tensor = self._look_up(root, module, BUFFERS, leaf)
        if tensor is None:
            raise _absent(member, _why_absent(module, leaf))
        if tensor.dtype is not tensors.dtype_named(member.layout.dtype) or tensor.shape != member.layout.sizes:
            raise Error(
                f"{member.name!r} was replaced by {shaped(tensor.dtype, tensor.shape)}, but its dtype and shape were "
                f"fixed at {member.layout} when the program was exported"
            )
        return tensor


def _absent(member: Member, reason: str) -> Error:
    return Error(f"the program needs {member.name!r}, {reason}", Code.INVALID_STATE)


def _why_absent(module: nn.Module, leaf: str) -> str:
    children, parameters, _ = tables_of(module)
    if f"{leaf}_orig" in parameters:
        return "which pruning or a weight hook has replaced; undo that, as torch.nn.utils.prune.remove does"
    if f"{leaf}_v" in parameters:
        return "which weight_norm has replaced; call remove_weight_norm"
    if "parametrizations" in children:
        return "which a parametrization has replaced; call remove_parametrizations"
    return "which was removed from the model"
