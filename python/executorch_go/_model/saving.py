"""Chooses what Model.save writes, and under which keys."""

import os
from collections.abc import Mapping, Set

from torch import Tensor

from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._files.datamap import Entry, read_entries
from executorch_go._files.layout import TensorLayout, memory_order
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource, StrPath, expanded
from executorch_go._model.naming import find_renaming, moves_weights, unmatched
from executorch_go._text import quoted


def for_target(
    trained: Mapping[str, Tensor], others: Mapping[str, Tensor | Entry] | None, target: Program
) -> dict[str, Tensor | Entry]:
    """Renames weights to a target's keys. With `others`, the result has every key that the target needs."""
    result: dict[str, Tensor | Entry] = {}
    needed = {value.name: value for method in target.methods.values() for value in method.external}
    pool: dict[str, Tensor | Entry] = {**(others or {}), **trained}
    for method in target.methods.values():
        keys = {value.name for value in method.external}
        renaming = find_renaming(trained or pool, keys)
        if renaming and not moves_weights(renaming, trained or pool, method.named_tensors):
            result |= {renaming(name): value for name, value in pool.items() if renaming(name) in keys}
    if not result:
        reason = f"it has no keys for {quoted(unmatched(trained or pool, needed))}"
        raise _misfit(target, [reason if needed else "it reads no .ptd; export it with external_constants"])

    problems = []
    if others is not None:
        result = {key: pool[key] for key in needed if key in pool} | result
        if absent := [key for key in needed if key not in result]:
            problems.append(f"it also needs {quoted(absent)}, which this model's data files do not hold")
    for key, value in result.items():
        want, have = needed[key].layout, _layout_of(value)
        assert want is not None
        if have is None or (have.dtype, have.sizes) != (want.dtype, want.sizes):
            problems.append(f"key {key!r} should be {want}, but is {have or 'an opaque blob'}")
        elif have.dim_order != want.dim_order:
            result[key] = tensors.dense(value.tensor() if isinstance(value, Entry) else value, want.dim_order)
    if problems:
        raise _misfit(target, problems)
    return result


def _layout_of(value: Tensor | Entry) -> TensorLayout | None:
    if isinstance(value, Entry):
        return value.layout
    sizes = tuple(value.shape)
    return TensorLayout(str(value.dtype).removeprefix("torch."), sizes, memory_order(sizes, value.stride()))


def _misfit(target: Program, problems: list[str]) -> Error:
    return Error("\n".join([f"the weights do not fit {target.name!r}:", *problems]), Code.INVALID_EXTERNAL_DATA)


def data_keys(program: Program) -> frozenset[str]:
    """The keys that a program reads, and any others in its data files."""
    needed = {value.name for method in program.methods.values() for value in method.external}
    return frozenset(needed | program.entries().keys())


def refuse_to_destroy(path: StrPath, precious: Set[str]) -> None:
    """Saving an adapter over the base would lose the base. It goes by contents, since files are renamed and linked."""
    if not os.path.isfile(expanded(path)):
        return
    source = FileSource(path)
    extension, _ = source.identify()
    if extension in ("pte", "bpte"):
        raise Error(f"saving to {source.name!r} would replace the program itself")
    try:
        held = read_entries(source, safetensors=True)
    except Error as failure:
        if failure.code != Code.INVALID_EXTERNAL_DATA:
            raise
        return
    if lost := [key for key in held if key in precious]:
        raise Error(
            f"saving to {source.name!r} would lose {len(lost)} other keys that it holds, such as {lost[0]!r}; "
            "save elsewhere, or with complete=True"
        )
