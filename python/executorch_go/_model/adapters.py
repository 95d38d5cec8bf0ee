"""Reads an adapter and fits it to a program, changing nothing."""

import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._files.datamap import Entry, read_entries
from executorch_go._files.layout import from_wire
from executorch_go._files.program import Method, Program, Value
from executorch_go._model import peft, peft_fit
from executorch_go._model.lora_graph import LoraGraph
from executorch_go._model.lora_names import file_form, is_adapter_weight, root_of
from executorch_go._model.naming import Renaming, find_renaming, moves_weights, unmatched
from executorch_go._text import quoted, shaped


def frozen_adapter(method: Method) -> dict[str, Value]:
    """The constants that belong to a method's adapter. Those of a second model, such as a teacher, do not."""
    roots = tuple({root_of(name) for name in method.parameters if is_adapter_weight(name)}) if method.trains else ("",)
    return {
        name: value
        for name, value in method.named_tensors.items()
        if value.constant and is_adapter_weight(name) and name.startswith(roots) and name not in method.parameters
    }


def replaceable(method: Method) -> dict[str, Value]:
    """The weights that any adapter may set. Where a method has LoRA weights, the rest are its base."""
    if method.trains:
        return frozen_adapter(method) | method.declared_parameters()
    return frozen_adapter(method) or {name: value for name, value in method.named_tensors.items() if value.constant}


def read(program: Program, graph: LoraGraph, path: Path) -> dict[str, Tensor]:
    """Returns private tensors under the program's names, in its dtypes and dim orders."""
    weights_path, config = peft.locate(path)
    given = {key: entry.tensor() for key, entry in read_entries(weights_path, safetensors=True).items()}
    matching = _Matching(program, given, from_peft=config is not None)
    problems = matching.run()
    weights = {name: given[key] for name, key in matching.keys.items()}
    problems = problems or _layout_problems(weights, matching.declared)

    fit = peft_fit.Fit()
    if config is not None and not problems:
        paths = {name: key.removeprefix(root_of(key)) for name, key in matching.keys.items()}
        fit = peft_fit.compare(config, peft_fit.layers_of(paths), weights, graph)
    if problems or fit.problems:
        heading = f"adapter {str(path)!r} does not fit {program.name!r}:"
        raise Error("\n".join([heading, *problems, *fit.problems]), Code.INVALID_EXTERNAL_DATA)
    for warning in fit.warnings:
        warnings.warn(warning, stacklevel=3)

    fitted = {}
    for name, tensor in weights.items():
        layout = matching.declared[name].layout
        assert layout is not None
        fitted[name] = tensors.allocate(layout).copy_(
            tensor.double() * fit.ratios[name] if name in fit.ratios else tensor
        )
    return fitted


class _Matching:
    """Finds the program's name for each key of an adapter."""

    def __init__(self, program: Program, given: Mapping[str, Tensor], *, from_peft: bool) -> None:
        self._program, self._given, self._from_peft = program, given, from_peft
        # By the program's names.
        self.keys: dict[str, str] = {}
        self.declared: dict[str, Value] = {}
        # Keys that repeat weights of the base, as PEFT's files do when lm_head is adapted.
        self._repeats: set[str] = set()

    def run(self) -> list[str]:
        """Returns what does not fit."""
        methods = [m for m in self._program.user_methods() if m.trains] or self._program.user_methods()
        methods = [method for method in methods if replaceable(method)]
        if not methods:
            return ["the program names no weights; export it with external_constants"]
        if not self._given:
            return ["it is empty"]

        everything = {name: value for method in methods for name, value in replaceable(method).items()}
        if self._given.keys() == everything.keys():
            # A file of ours for several methods holds each one's names.
            self.keys, self.declared = {name: name for name in everything}, everything
            return []
        for method in methods:
            self._match(method)
        if not self.keys:
            strays = unmatched([*map(file_form, self._given)], {*map(file_form, replaceable(methods[0]))})
            return [f"the program has no replaceable weight for {quoted(strays)}"]
        if strays := sorted(self._given.keys() - self.keys.values() - self._repeats):
            return [f"the program has no replaceable weight for {quoted(strays)}"]
        return [f"it lacks {quoted(absent)}" for method in methods if (absent := self._absent(method))]

    def _absent(self, method: Method) -> list[str]:
        if self.keys.keys().isdisjoint(replaceable(method)):
            return []
        # Our own files hold only what was trained, while PEFT would run without the rest of the adapter.
        frozen = frozen_adapter(method) if self._from_peft or not method.trains else {}
        return [name for name in [*method.parameters, *frozen] if name not in self.keys]

    def _match(self, method: Method) -> None:
        targets, known = replaceable(method), method.named_tensors | method.declared_parameters()
        guides = [key for key in self._given if is_adapter_weight(key)] or list(self._given)
        # The names as they are come first, since a program may hold two adapters that PEFT would name alike.
        for spell in (str, file_form):
            spelled = {spell(name): name for name in targets}
            spelled_guides = {spell(key) for key in guides}
            if len(spelled) < len(targets):
                return
            renaming = find_renaming(sorted(spelled_guides), spelled)
            if renaming is None or moves_weights(renaming, spelled_guides, known):
                continue
            pairs = [(spelled.get(renaming(spell(key))), key) for key in self._given]
            for name, key in pairs:
                if name is None:
                    self._match_base_weight(method, renaming, key)
                elif self._is_first_or_equal(name, key):
                    self.keys.setdefault(name, key)
                    self.declared[name] = targets[name]
            return

    def _is_first_or_equal(self, name: str, key: str) -> bool:
        first = self.keys.get(name, key)
        if first != key and torch.equal(self._given[first], self._given[key]):
            self._repeats.add(key)
        return first == key

    def _match_base_weight(self, method: Method, renaming: Renaming, key: str) -> None:
        name, tensor = renaming(key), self._given[key]
        declared = method.named_tensors.get(name)
        if is_adapter_weight(key) or not key.startswith(renaming.old_prefix):
            return
        if declared is None and (".original_module." in key or key.endswith(".num_batches_tracked")):
            # Nothing is computed with these.
            self._repeats.add(key)
        elif declared is not None and not declared.constant:
            # A buffer that training changes.
            self.keys[name], self.declared[name] = key, declared
        elif self._is_in_base(method, declared, tensor):
            self._repeats.add(key)
        elif declared is not None and tensor.dim() < 2 and self._from_peft:
            # PEFT replaces biases and norms too. A matrix may be tied to another, which the file does not show.
            self.keys[name], self.declared[name] = key, declared

    def _is_in_base(self, method: Method, declared: Value | None, tensor: Tensor) -> bool:
        """A weight that is tied or embedded has another name or none, so any constant may be it."""
        if declared is not None:
            candidates: Collection[Entry | None] = [self._program.entry_of(declared)]
        else:
            slots = [slot for slot in self._program.lower(method)["slots"] if slot.get("kind") == "constant"]
            candidates = {Entry(from_wire(s["layout"]), self._program.sources.range(s["range"])) for s in slots}
        for entry in candidates:
            if entry and entry.layout and entry.layout.sizes == tensor.shape:
                stored = entry.tensor()
                if torch.equal(stored, tensor.to(stored.dtype) if _convertible(tensor, stored.dtype) else tensor):
                    return True
        return False


def _convertible(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype or (tensor.is_floating_point() and dtype.is_floating_point)


def _layout_problems(weights: Mapping[str, Tensor], declared: Mapping[str, Value]) -> list[str]:
    problems = []
    for name, tensor in weights.items():
        layout = declared[name].layout
        assert layout is not None
        if tensor.shape != layout.sizes or not _convertible(tensor, tensors.dtype_named(layout.dtype)):
            problems.append(f"{name!r} should be {layout}, but is {shaped(tensor.dtype, tensor.shape)}")
    return problems
