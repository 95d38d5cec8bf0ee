"""Finds a program's parameters and buffers, and the methods that share them."""

import dataclasses

from executorch_go._engine.runner import Runner
from executorch_go._engine.session import Session
from executorch_go._engine.weights import StateKey, Variable
from executorch_go._errors import Code, Error
from executorch_go._files.layout import TensorLayout
from executorch_go._files.program import Method, Program
from executorch_go._model.naming import find_renaming


@dataclasses.dataclass
class Member:
    """A parameter or a buffer of a model."""

    # The method that declares it, and its key there.
    method: str
    key: StateKey
    layout: TensorLayout
    trainable: bool
    # The names under which methods read it.
    names: list[str]

    def is_buffer_of(self, method: Method) -> bool:
        return not self.trainable and self.method == method.name

    def variable(self, session: Session) -> Variable:
        runner = session.prepare(self.method)
        assert isinstance(runner, Runner)
        return next(variable for variable in runner.variables if variable.key == self.key)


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
    for method in program.user_methods():
        # A method that was bound before a member was found reads that name as a constant.
        if any(value.constant and name in session.weights.live for name, value in method.named_tensors.items()):
            session.unbind(method.name)
    return members


def _collect(session: Session, method: Method, runner: Runner, members: dict[str, Member], *, is_main: bool) -> None:
    weights, known_keys, unnamed = session.weights, {member.key for member in members.values()}, 0
    trained = set(method.parameters)
    for variable in runner.variables:
        name, key = variable.name, variable.key
        if key is None or key in known_keys:
            continue
        known_keys.add(key)
        if not variable.trainable:
            if not name:
                label, unnamed = f"_state.{method.name}.{unnamed}", unnamed + 1
            else:
                label = f"_state.{method.name}.{name}" if name in members or name in trained else name
            # Other methods read a buffer that training updates, such as running statistics, as a constant.
            names = [name] if label == name and is_main and method.trains else []
            members[label] = Member(method.name, key, variable.layout, trainable=False, names=names)
            weights.live.update(dict.fromkeys(names, weights.state[key]))
        elif name not in weights.live:
            weights.live[name] = weights.state.pop(key)
            members[name] = Member(method.name, key, variable.layout, trainable=True, names=[name])
        elif name not in members or _start(variable) != _start(members[name].variable(session)):
            raise Error(
                f"method {method.name!r} and an earlier one each train another {name!r}, and a module "
                "has one parameter for a name; use _load_for_executorch_for_training",
                Code.NOT_SUPPORTED,
            )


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


def _start(variable: Variable) -> bytes | None:
    return variable.start.read() if variable.start else None


def _same_start(session: Session, member: Member, method: Method, name: str) -> bool:
    theirs = session.program.entry_of(method.named_tensors[name])
    return theirs is not None and theirs.range.read() == _start(member.variable(session))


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
