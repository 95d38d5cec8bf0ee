"""Reads an adapter and fits it to a program, changing nothing."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._files.datamap import read_entries
from executorch_go._files.program import Method, Program, Value
from executorch_go._model import peft
from executorch_go._model.naming import find_renaming, unmatched, without_adapter_name
from executorch_go._text import quoted, shaped


def is_lora(name: str) -> bool:
    return any(part.lower() in ("lora_a", "lora_b") for part in name.split("."))


def replaceable(method: Method) -> dict[str, Value]:
    """The weights that an adapter may set. Where a method has LoRA weights, the rest are its base."""
    if method.trains:
        return method.declared_parameters()
    constants = {name: value for name, value in method.named_tensors.items() if value.constant}
    return {name: value for name, value in constants.items() if is_lora(name)} or constants


def read(program: Program, path: Path) -> dict[str, Tensor]:
    """Returns private tensors under the program's names, in its dtypes and dim orders."""
    entries = read_entries(peft.weights_file(path) if path.is_dir() else path, safetensors=True)
    given = {key: entry.tensor() for key, entry in entries.items()}
    methods = [m for m in program.user_methods() if m.trains] or program.user_methods()
    groups = [(method, targets) for method in methods if (targets := replaceable(method))]
    if not given or not groups:
        reason = "it is empty" if groups else "the program names no weights; export it with external_constants"
        raise _misfit(program, path, [reason])

    # A file of ours for several methods holds each one's names.
    everything = {name: value for _, targets in groups for name, value in targets.items()}
    matches = [dict(zip(given, given, strict=True))] if set(given) == set(everything) else []
    matches = matches or [names for _, targets in groups if (names := _match(given, targets))]
    if not matches:
        strays = unmatched([*map(without_adapter_name, given)], {*map(without_adapter_name, groups[0][1])})
        raise _misfit(program, path, [f"the program has no replaceable weight for {quoted(strays)}"])

    fitted = {name: given[key] for names in matches for key, name in names.items()}
    problems = [
        f"it lacks {quoted(absent)}"
        for method, targets in groups
        if fitted.keys() & targets.keys()
        and (absent := [name for name in targets if name not in fitted and (method.trains or is_lora(name))])
    ]
    for name, tensor in fitted.items():
        layout = everything[name].layout
        assert layout is not None
        dtype = tensors.dtype_named(layout.dtype)
        if tensor.shape != layout.sizes or not (
            tensor.dtype is dtype or (tensor.is_floating_point() and dtype.is_floating_point)
        ):
            problems.append(f"{name!r} should be {layout}, but is {shaped(tensor.dtype, tensor.shape)}")
        else:
            fitted[name] = tensors.allocate(layout).copy_(tensor)
    if problems:
        raise _misfit(program, path, problems)
    return fitted


def _match(given: Mapping[str, Tensor], targets: Mapping[str, Value]) -> dict[str, str] | None:
    """Maps each key of an adapter to a name of the program."""
    if renaming := find_renaming(given, targets):
        return {key: renaming(key) for key in given}
    plain = {without_adapter_name(name): name for name in targets}
    keys = {without_adapter_name(key): key for key in given}
    if len(plain) == len(targets) and len(keys) == len(given) and (renaming := find_renaming(keys, plain)):
        return {key: plain[renaming(short)] for short, key in keys.items()}
    return None


def _misfit(program: Program, path: Path, problems: list[str]) -> Error:
    return Error(
        "\n".join([f"adapter {str(path)!r} does not fit {program.name!r}:", *problems]), Code.INVALID_EXTERNAL_DATA
    )
