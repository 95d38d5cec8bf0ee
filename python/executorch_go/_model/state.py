"""Finds a program's parameters and buffers, and the methods that share them."""

import dataclasses
from typing import Any

import torch
from torch import nn

from executorch_go._engine.runner import Runner
from executorch_go._engine.session import Session
from executorch_go._engine.weights import StateKey, state_key
from executorch_go._errors import Code, Error
from executorch_go._files.program import Method, Program
from executorch_go._model.naming import find_renaming


@dataclasses.dataclass
class Member:
    """A parameter or a buffer of a model."""

    # The method that declares it, and its place among that method's state.
    method: str
    position: int
    # Where the session keeps it: under names that methods know it by, and for a buffer under a key too.
    names: list[str]
    key: StateKey | None = None

    @property
    def trainable(self) -> bool:
        return self.key is None

    def slot(self, session: Session) -> dict[str, Any]:
        """Says where its first value is."""
        runner = session.prepare(self.method)
        assert isinstance(runner, Runner)
        return runner.state[self.position][0]


def prepare_all(session: Session) -> dict[str, Member]:
    """Binds every method, and returns the members by their names in a state dict."""
    program = session.program
    main = program.main_method()
    members: dict[str, Member] = {}
    for method in sorted(program.user_methods(), key=lambda method: (method is not main, not method.trains)):
        _share_renamed(session, method, members)
        runner = session.prepare(method.name)
        if isinstance(runner, Runner):
            _collect(session, method, runner, members, is_main=method is main)
        elif method.trains:
            raise Error(
                f"{program.name!r} trains through a delegate, whose weights only ExecuTorch's runtime holds; "
                "use _load_for_executorch_for_training",
                Code.NOT_SUPPORTED,
            )
    return members


def _collect(session: Session, method: Method, runner: Runner, members: dict[str, Member], *, is_main: bool) -> None:
    weights, known_keys, unnamed = session.weights, {member.key for member in members.values()}, 0
    trained = set(method.parameters)
    for position, (slot, tensor) in enumerate(runner.state):
        name, key = slot.get("name", ""), state_key((method.name, 0), slot)
        if slot.get("trainable"):
            if name not in weights.live:
                weights.live[name] = weights.state.pop(key)
                members[name] = Member(method.name, position, [name])
            elif _start(session.program, slot) != _start(session.program, members[name].slot(session)):
                raise Error(
                    f"methods {members[name].method!r} and {method.name!r} each train another {name!r}, and a module "
                    "has one parameter for a name; use _load_for_executorch_for_training",
                    Code.NOT_SUPPORTED,
                )
        elif key not in known_keys:
            known_keys.add(key)
            if not name:
                label, unnamed = f"_state.{method.name}.{unnamed}", unnamed + 1
            else:
                label = f"_state.{method.name}.{name}" if name in members or name in trained else name
            # Other methods read a buffer that training updates, such as running statistics, as a constant.
            members[label] = Member(method.name, position, [name] if name and is_main and method.trains else [], key)
            weights.live.update(dict.fromkeys(members[label].names, tensor))


def _share_renamed(session: Session, method: Method, members: dict[str, Member]) -> None:
    """Lets a method that was exported under another wrapper see the trained weights."""
    trained = [name for name, member in members.items() if member.trainable]
    named = method.named_tensors
    if not trained or method.trains or any(name in named for name in trained):
        return
    try:
        renaming = find_renaming(trained, named)
    except Error:
        return
    # Equal first values tell the same weights from a look-alike, such as a teacher's.
    if renaming and all(_same_start(session, members[name], method, renaming(name)) for name in trained):
        for name, member in members.items():
            if member.names and renaming(name) in named:
                member.names.append(renaming(name))
                session.weights.live[renaming(name)] = session.weights.live[name]


def _start(program: Program, slot: dict[str, Any]) -> bytes | None:
    return program.sources.range(slot["range"]).read() if "range" in slot else None


def _same_start(session: Session, member: Member, method: Method, name: str) -> bool:
    theirs = session.program.entry_of(method.named_tensors[name])
    return theirs is not None and theirs.range.read() == _start(session.program, member.slot(session))


def blind_methods(program: Program, members: dict[str, Member]) -> set[str]:
    """The methods that compute with weights of their own, and name none of the trained ones."""
    names = {name for member in members.values() if member.trainable for name in member.names}
    return {
        method.name
        for method in program.user_methods()
        if names
        and not method.trains
        and method.instructions
        and method.frozen_elements
        and names.isdisjoint(method.named_tensors)
    }


def attach(root: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Registers a tensor under a dotted name. It bypasses nn.Module's checks, since any name may occur in a file."""
    *path, leaf = name.split(".")
    for part in path:
        root = root._modules.get(part) or root._modules.setdefault(part, nn.Module())  # type: ignore[assignment]
    if isinstance(tensor, nn.Parameter):
        root._parameters[leaf] = tensor
    else:
        root._buffers[leaf] = tensor


def attached(root: nn.Module, name: str) -> torch.Tensor:
    *path, leaf = name.split(".")
    holder: Any = root
    for part in path:
        holder = holder._modules[part]
    tensor: torch.Tensor = holder._parameters[leaf] if leaf in holder._parameters else holder._buffers[leaf]
    return tensor
