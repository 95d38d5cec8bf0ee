"""Keyword calls: inputs and outputs under the names that a file gives them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from executorch_go import _torch_private
from executorch_go._errors import BadTypeError, type_name
from executorch_go._native.messages import Method, Tree
from executorch_go._native.values import literal_of
from executorch_go._text import quoted


class Outputs(dict[Any, Any]):
    """Results by name. As with transformers' outputs, a name is an attribute too, and a position an index."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the program has no output {name!r}; its outputs are {quoted(self)}")
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return tuple(self.values())[key] if is_position else super().__getitem__(key)


_torch_private.register_pytree_node(
    Outputs,
    lambda outputs: (list(outputs.values()), list(outputs)),
    lambda values, names: Outputs(zip(names, values, strict=True)),
)


def flat_inputs(method: Method, given: Sequence[Any], named: Mapping[Any, Any], where: str) -> list[Any]:
    """Puts the named inputs after the positional ones. One that was fixed at export may be left out."""
    keywords = method.signature.keywords
    if keywords is None:
        raise BadTypeError(
            f"{where} has no names for its inputs, so it cannot take {quoted(named)}; pass them by position, "
            "or export it with keyword arguments"
        )
    unknown = [name for name in named if name not in keywords.keys]
    if unknown:
        raise BadTypeError(f"{where} has no input {quoted(unknown)}; its named inputs are {quoted(keywords.keys)}")
    arguments = method.signature.positional
    if len(given) < len(arguments):
        raise BadTypeError(
            f"{where} takes {len(arguments)} positional inputs before its named ones, but got {len(given)}"
        )

    positional = []
    for position, tree in enumerate(arguments):
        positional += _leaves(tree, given[position], f"{where}: input {position}")
    end = len(positional)
    positional += given[len(arguments) :]
    inputs = list(positional)
    absent = []
    for name, tree in zip(keywords.keys, keywords.children, strict=True):
        start, end = end, end + _leaf_count(tree)
        declared = method.inputs[start:end]
        if start < len(positional) and name in named:
            raise BadTypeError(f"{where} got input {name!r} both by position and by name")
        if name in named:
            inputs += _leaves(tree, named[name], f"{where}: input {name!r}")
        elif end <= len(positional):
            continue
        elif start >= len(positional) and not any(value.layout for value in declared):
            inputs += [literal_of(value) for value in declared]
        else:
            absent.append(name)
    if absent:
        raise BadTypeError(f"{where} also needs {quoted(absent)}")
    return inputs


def named_outputs(tree: Tree, outputs: Sequence[Any]) -> Any:
    """Mutated inputs have no place in the tree. If there are any, it follows them in a tuple."""
    mutated = outputs[: len(outputs) - _leaf_count(tree)]
    results = _nested(tree, iter(outputs[len(mutated) :]))
    return (*mutated, results) if mutated else results


def _leaf_count(tree: Tree) -> int:
    return 1 if tree.kind == "leaf" else sum(map(_leaf_count, tree.children))


def _leaves(tree: Tree, given: Any, role: str) -> list[Any]:
    if tree.kind == "leaf":
        return [given]
    if tree.kind == "dict":
        fields = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
        if {key for key, value in fields.items() if value is not None or key in tree.keys} != set(tree.keys):
            raise BadTypeError(f"{role} must be a dict with the keys {quoted(tree.keys)}")
        members = [fields[key] for key in tree.keys]
    elif isinstance(given, list | tuple) and len(given) == len(tree.children):
        members = list(given)
    else:
        raise BadTypeError(f"{role} must be a {tree.kind} of {len(tree.children)}, and this {type_name(given)} is not")
    return [leaf for child, member in zip(tree.children, members, strict=True) for leaf in _leaves(child, member, role)]


def _nested(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind == "leaf":
        return next(leaves)
    members = [_nested(child, leaves) for child in tree.children]
    if tree.kind == "dict":
        return Outputs(zip(tree.keys, members, strict=True))
    return members if tree.kind == "list" else tuple(members)
