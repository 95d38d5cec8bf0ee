"""Looks through a module for all that a graph of it depends on, since a user may change any of that between calls."""

import dataclasses
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

import torch
import transformers
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from executorch_go import _torch_private
from executorch_go._hf.models.substitutes import is_a_librarys

# transformers leaves these on a model. They only serve gradient checkpointing and outputs that were not asked for.
_IDLE_HOOKS = ("make_inputs_require_grads", "output_capturing_hook")
# These change no result.
_IDLE_ATTRIBUTES = {
    *vars(nn.Module()).keys() - {"training"},
    "forward",
    "gradient_checkpointing",
    "_gradient_checkpointing_func",
    "_attn_implementation_internal",
    "_require_grads_hook",
    "_require_grads_hooks",
    "_output_capturing_hooks_installed",
    "max_seq_len_cached",
    "peft_config",
    "use_cache",
}
_IS_DISABLED = "_disable_adapters"


@dataclasses.dataclass
class Survey:
    # Two states of a module with equal structures have the same graph, over their own tensors.
    structure: list[Hashable] = dataclasses.field(default_factory=list)
    # An active adapter's name is replaced by its position, and the other adapters are left out.
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    # LoRA layers that are turned off compute as if they were on, with zeros for the tensor of that name.
    turned_off: dict[str, lora.Linear] = dataclasses.field(default_factory=dict)
    has_adapter: bool = False
    has_disabled_layers: bool = False
    # Why no graph can stand for the module.
    obstacle: str | None = None


class Surveyor:
    """A large model's survey takes as long as a short step, so it is reused while each attribute is the same object."""

    def __init__(self, root: nn.Module, *, without: nn.Module | None = None) -> None:
        self._root = root
        self._without = without
        self._survey: Survey | None = None
        self._containers: list[Iterable[object]] = []
        self._members: list[object] = []

    def survey(self) -> Survey:
        members = list(itertools.chain.from_iterable(self._containers))
        is_same = len(members) == len(self._members) and all(map(operator.is_, members, self._members))
        if self._survey is None or not is_same:
            walk = _Walk(self._root, self._without)
            self._survey, self._containers = walk.survey, walk.containers
            self._members = list(itertools.chain.from_iterable(self._containers))
        return self._survey


class _Walk:
    def __init__(self, root: nn.Module, without: nn.Module | None) -> None:
        self.survey = Survey()
        # Live views of all that the survey has read.
        self.containers: list[Iterable[object]] = []
        self._root = root
        self._without = without
        self._classes: set[type] = set()
        self._configs: set[int] = set()
        self._functions: set[object] = set()
        for hooks in _torch_private.global_hooks():
            self._watch_hooks(hooks, "every module")
        self._visit(root, "", {})

    def _visit(self, module: nn.Module, path: str, adapters: dict[str, str | None]) -> None:
        """`adapters` renames those of the PEFT layer around the module, and has None for the inactive ones."""
        kind: type = type(module)
        self._note_class(kind)
        if module is not self._root:
            where = f"the module {path[:-1]!r}"
            for hooks in _torch_private.hooks_of(module):
                self._watch_hooks(hooks, where)
            if module is self._without:
                return
            if "forward" in vars(module):
                self.survey.obstacle = f"{where} has been given another forward"
        attributes = dict(vars(module))
        self.containers.append(vars(module).values())
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            adapters = _adapters_of(module)
            self.survey.has_adapter = True
            if module.disable_adapters and self._turn_off(module, path):
                attributes[_IS_DISABLED] = False

        self.survey.structure.append((path, kind))
        children, parameters, buffers = (
            dict(self._renamed(each, adapters)) for each in _torch_private.tables_of(module)
        )
        named = (
            {name: value for name, value in attributes.items() if name not in _IDLE_ATTRIBUTES} | parameters | buffers
        )
        for name, value in named.items():
            self.survey.structure.append((name, self._outline(value, path + name, adapters)))
        for name, child in children.items():
            if child is not None:
                self._visit(child, f"{path}{name}.", adapters)

    def _turn_off(self, layer: Any, path: str) -> bool:
        """Says whether zeros can stand for the layer's being disabled."""
        self.survey.has_disabled_layers = True
        if getattr(layer, "merged", False):
            self.survey.obstacle = "an adapter is both merged and disabled"
        if type(layer) is not lora.Linear or layer.lora_variant or any(layer.lora_bias.values()):
            return False
        for position, name in enumerate(layer.active_adapters):
            if name in layer.lora_B:
                self.survey.turned_off[f"{path}lora_B.<{position}>.weight"] = layer
        return any(name in layer.lora_B for name in layer.active_adapters)

    def _renamed(self, table: dict[Any, Any], adapters: dict[str, str | None]) -> list[tuple[Any, Any]]:
        self.containers.append(table.values())
        pairs = ((adapters.get(name, name), value) for name, value in table.items())
        return [(name, value) for name, value in pairs if name is not None]

    def _outline(self, value: object, name: str, adapters: dict[str, str | None]) -> Hashable:
        if isinstance(value, Tensor):
            self.survey.tensors[name] = value
            return Tensor
        if isinstance(value, str):
            return adapters.get(value, value)
        if isinstance(value, transformers.PreTrainedConfig):
            return self._outline_of_config(value, name)
        if isinstance(value, dict):
            members = self._renamed(value, adapters)
            return tuple((key, self._outline(each, f"{name}.{key}", adapters)) for key, each in members)
        if isinstance(value, list | tuple | set):
            self.containers.append(value)
            outlines = (self._outline(each, f"{name}.{at}", adapters) for at, each in enumerate(value))
            return tuple(each for each in outlines if each is not None)
        if callable(value) and not isinstance(value, type | nn.Module) and not is_a_librarys(value):
            return self._outline_of_callable(value, name)
        return value if isinstance(value, Hashable) else id(value)

    def _outline_of_callable(self, function: Any, name: str) -> Hashable:
        """A graph would keep what a user's function reads from around it, such as a weight that follows a schedule."""
        if not inspect.isfunction(function):
            self.survey.obstacle = f"{name!r} is a {type(function).__name__}, whose state a plan cannot follow"
        if not inspect.isfunction(function) or function in self._functions:
            return id(function)
        self._functions.add(function)
        captured = _Captured(function)
        self.containers.append(captured)
        if not all(map(_is_followed, captured)):
            self.survey.obstacle = (
                f"the function {function.__name__!r} reads an object whose state a plan cannot follow"
            )
        return function, self._outline(list(captured), name, {})

    def _outline_of_config(self, config: transformers.PreTrainedConfig, name: str) -> Hashable:
        """Most modules hold the same one."""
        if id(config) in self._configs:
            return id(config)
        self._configs.add(id(config))
        self.containers.append(vars(config).values())
        return self._outline({key: each for key, each in vars(config).items() if key not in _IDLE_ATTRIBUTES}, name, {})

    def _note_class(self, kind: type) -> None:
        """A patch to the class, or to a function in its file, changes the graph."""
        if kind in self._classes:
            return
        self._classes.add(kind)
        is_a_models = kind.__module__.startswith("transformers.models.")
        for scope in [vars(kind), *([vars(sys.modules[kind.__module__])] if is_a_models else [])]:
            self.containers.append(scope.values())
            functions = list(filter(inspect.isfunction, scope.values()))
            self.survey.structure.append(self._outline(functions, kind.__qualname__, {}))

    def _watch_hooks(self, hooks: dict[int, Any], where: str) -> None:
        self.containers.append(hooks.values())
        if not all(map(_is_idle, hooks.values())):
            self.survey.obstacle = f"{where} has a hook"


class _Captured:
    """A live view of the variables around a function that it reads, and of its defaults."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function

    def __iter__(self) -> Iterator[object]:
        variables = inspect.getclosurevars(self._function)
        return itertools.chain(
            variables.nonlocals.values(), variables.globals.values(), self._function.__defaults__ or ()
        )


def _is_followed(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_followed, value.values() if isinstance(value, dict) else value))
    is_plain = isinstance(value, Tensor | transformers.PreTrainedConfig | types.ModuleType | type | str | float | int)
    return is_plain or value is None or inspect.isroutine(value) or isinstance(value, torch.dtype)


def _is_idle(hook: object) -> bool:
    return getattr(hook, "__name__", "") in _IDLE_HOOKS and hook.__module__.startswith(("transformers.", "peft."))


def _adapters_of(layer: Any) -> dict[str, str | None]:
    tables: Iterable[Collection[str]] = (operator.attrgetter(name)(layer) for name in layer.adapter_layer_names)
    inactive: dict[str, str | None] = {name: None for table in tables for name in table}
    return inactive | {name: f"<{position}>" for position, name in enumerate(layer.active_adapters)}
