"""`quantize`, which packs a base's weights into 4 or 8 bits. It does not import torch."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files import datamap, store
from executorch_go._files.exports import ExportFolder, export_at
from executorch_go._files.loaders import DataPaths, items_of, sources_of, whole_number
from executorch_go._files.program import Program, open_program
from executorch_go._files.source import FileSource, Source, StrPath, expanded, wire_path
from executorch_go._native import go, jobs, messages
from executorch_go._native.runtime import Handle
from executorch_go._text import byte_count

ALGORITHMS = ("affine", "hqq_scale_only")
USUAL_GROUP_SIZES = {4: 32, 8: 0}


@dataclasses.dataclass(frozen=True)
class Quantized:
    """What `quantize` wrote. It prints as a short summary.

    Attributes:
        path: The new `.ptd` file.
        packed_keys: The number of keys that were quantized.
        copied_keys: The number of keys that were copied as they were.
        bytes_before: The size of all values in the original data.
        bytes_after: The size of all values in the new file.
        worst_key: The key of the weight that quantizing changed most.
        worst_error: The norm of that weight's change, divided by the norm of the weight.
    """

    path: Path
    packed_keys: int
    copied_keys: int
    bytes_before: int
    bytes_after: int
    worst_key: str
    worst_error: float

    def __str__(self) -> str:
        return (
            f"wrote {str(self.path)!r}, with {self.packed_keys} keys packed and {self.copied_keys} copied\n"
            f"size: {byte_count(self.bytes_before)} before, {byte_count(self.bytes_after)} after "
            f"({self.bytes_after / self.bytes_before:.3f})\n"
            f"worst error: {self.worst_error:.2%} of the norm of {self.worst_key!r}"
        )


def quantize(
    program: StrPath,
    data: DataPaths = None,
    *,
    output: StrPath | None = None,
    bits: int = 4,
    group_size: int | None = None,
    algorithm: str = "affine",
    keep: str | Sequence[str] = (),
    force: bool = False,
    progress: bool = True,
) -> Quantized:
    """Packs a program's frozen weights into 4 or 8 bits, and writes them with the rest of its data as one `.ptd`.

    The program stays as it is, and takes the new file in place of the old ones. An export's folder loads with the
    result from then on. A weight is packed if it is a frozen floating-point matrix that the program only multiplies by
    or uses as an embedding table. All other keys are copied.

    Args:
        program: A `.pte` file, or a folder that `export` made.
        data: The data files to pack. They are required with a `.pte`. For an export, the default is its checkpoint.
        output: The `.ptd` file to write. It is required with a `.pte`. For an export, the default is `base.int4.ptd` or
            `base.int8.ptd` in its folder.
        bits: The bits for each element, 4 or 8.
        group_size: How many columns share a scale, or 0 for a whole row. The default is 32 for 4 bits, and 0 for 8.
        algorithm: How the scales are chosen, as in torchao: `"affine"`, or `"hqq_scale_only"`, which has a smaller
            error and is slower.
        keep: Keys to copy without packing. Give each whole, by dotted parts such as `"lm_head"`, or with wildcards such
            as `"*.layers.0.*"`.
        force: Whether to replace the output if it exists.
        progress: Whether to show a progress bar.

    Returns:
        The path and size of the result, and the worst error.

    Raises:
        Error: If an option is invalid or missing, the files do not load, the program has delegates, no key can be
            packed, an entry of `keep` fits no key, or a weight to pack has a NaN or an infinity. Also if the output
            does not end in `.ptd`, is one of the inputs, exists without `force`, or cannot be written, or if an
            export's folder is read-only or its base has changed.
        TypeError: If an option has the wrong type.

    Warns:
        UserWarning: If the data that is given is not the base that an export was made with.
    """
    options = _options(bits, group_size, algorithm, keep)
    export = export_at(program)
    opened = _open_export(export, items_of(data)) if export else open_program(program, data)
    if not opened.data:
        raise Error(f"give the data files of {opened.name!r} too; only weights outside a .pte can be packed")
    if output is None and export is None:
        raise Error("give --output (output=); only an export's folder has a place for the result")
    path = Path(expanded(program), f"base.int{options.bits}.ptd") if output is None else Path(expanded(output))
    _require_replaceable(path, opened, export, is_allowed=force)
    folder = _writable_folder(export) if export else b""

    job, real_path = Handle(opened), os.fsencode(os.path.realpath(path))
    total = go.new_quantizing(job, opened.handle, opened.data_map(), options, wire_path(path), folder, real_path)
    with store.progress_bar(total, shown=progress) as advance:
        report = msgspec.json.decode(jobs.finish(job, advance), type=messages.QuantizeReport)
    return Quantized(path, **msgspec.structs.asdict(report))


def pack(sources: Sequence[Source], keys: list[str], path: Path, *, bits: int) -> None:
    """Is `quantize` with its defaults, for a caller that has no program."""
    data = datamap.open_map(sources)
    job = Handle(data)
    total = go.new_packing(job, data, keys, _options(bits, None, ALGORITHMS[0], ()), wire_path(path))
    with store.progress_bar(total, shown=True) as advance:
        jobs.finish(job, advance)


def _open_export(export: ExportFolder, given: Sequence[object]) -> Program:
    """The result takes the place of the whole base, so that is what it must be made from."""
    source, base = FileSource(export.program), sources_of(export.checkpoint_or(given))
    whole = Program(source, [*sources_of(export.own_data), *base])
    whole.check_data(whole.methods.values())
    return Program(source, base)


def _writable_folder(export: ExportFolder) -> bytes:
    if not os.access(export.path, os.W_OK):
        raise Error(
            f"{export.path!r} is read-only, so its loads would not use the result. Quantize a copy of it, or "
            f"{export.program!r} with the checkpoint as its data, and give that result to each load",
            Code.ACCESS_FAILED,
        )
    return os.fsencode(os.path.realpath(export.path))


def _options(bits: int, group_size: int | None, algorithm: str, keep: str | Sequence[str]) -> messages.QuantizeOptions:
    bits = whole_number(bits, "bits")
    group = USUAL_GROUP_SIZES.get(bits, 0) if group_size is None else whole_number(group_size, "group_size")
    patterns = items_of(keep)
    for role, text in [("algorithm", algorithm), *(("each key to keep", pattern) for pattern in patterns)]:
        if not isinstance(text, str):
            raise BadTypeError(f"{role} must be a str, not {type_name(text)}")
    return messages.QuantizeOptions(bits, group, algorithm, list(map(str, patterns)))


def _require_replaceable(path: Path, program: Program, export: ExportFolder | None, *, is_allowed: bool) -> None:
    if path.suffix.lower() != ".ptd":
        raise Error(f"{str(path)!r} must end in .ptd, the only format that holds packed weights")
    if not path.exists():
        return
    inputs = [source.path for source in [program.source, *program.data] if isinstance(source, FileSource)]
    if any(map(path.samefile, filter(os.path.exists, [*inputs, *(export.own_data if export else [])]))):
        raise Error(f"{str(path)!r} is one of the inputs, which packing cannot give back; choose another output")
    if not is_allowed:
        raise Error(f"{str(path)!r} exists; pass --force (force=True) to replace it")
