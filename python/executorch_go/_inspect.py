"""Describes a file without reading its weights."""

import dataclasses
import os
from typing import Any

import msgspec

from executorch_go import _planning
from executorch_go._errors import Code, Error
from executorch_go._files.datamap import Entry, read_entries
from executorch_go._files.exports import ExportFolder, export_at
from executorch_go._files.loaders import checkpoint_files
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource, PackedSource, StrPath
from executorch_go._layout import TensorLayout
from executorch_go._native import go
from executorch_go._native.messages import InputShapes, Method, Peaks, PlanRequest, Value, Variant
from executorch_go._report import Report
from executorch_go._text import printable, quoted

_USUAL_TOKENS = 2048


def _tensor(layout: TensorLayout | None, size: int) -> dict[str, Any]:
    fields = dataclasses.asdict(layout) if layout else {}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()} | {"bytes": size}


def _value(value: Value) -> dict[str, Any]:
    return {"kind": value.kind} | (
        _tensor(value.layout, value.nbytes) | {"dynamic": value.dynamic} if value.layout else {}
    )


def _key(name: str, entry: Entry) -> dict[str, Any]:
    source = entry.range.source
    if not isinstance(source, PackedSource):
        return {"name": name} | _tensor(entry.layout, entry.range.size)
    packing = {
        "encoding": source.described.encoding,
        "bits": source.described.bits,
        "group_size": source.described.group,
    }
    return {"name": name} | _tensor(entry.layout, source.stored_size) | packing


def _packed_base_of(export: ExportFolder | None) -> list[FileSource]:
    """No other data changes a plan."""
    return (
        [FileSource(export.packed_base)] if export and export.packed_base and os.path.exists(export.packed_base) else []
    )


def _request_for(method: Method) -> PlanRequest:
    return PlanRequest(_planning.options_with(writes={}), method.number, Variant())


def _peaks(peaks: Peaks) -> dict[str, int]:
    return {"peak_bytes": peaks.own, "least_peak_bytes": peaks.least}


def _plan(program: Program, method: Method, *, is_export: bool) -> dict[str, Any] | None:
    """None for a method that has delegates, or that cannot run. `verify` says why."""
    batch = method.inputs[0].layout if is_export and method.inputs else None
    tokens = min([_USUAL_TOKENS, *batch.sizes[1:]]) if batch else 0
    calls = [InputShapes([[1, tokens]] * len(method.inputs))] if tokens else []
    try:
        summary = go.summarize_plan(program.handle, program.data_map(), _request_for(method), calls)
    except Error:
        return None
    plan = {"steps": summary.steps, "fused": summary.fused, **_peaks(summary.peaks[0])}
    plan |= {"mapped_bytes": summary.weights.bytes, "least_mapped_bytes": summary.weights.bytes_at_once}
    return plan | ({"one_row": {"tokens": tokens, **_peaks(summary.peaks[1])}} if calls else {})


def _method(program: Program, method: Method, *, is_export: bool) -> dict[str, Any]:
    parameters = zip(method.parameters, method.outputs[method.first_parameter :], strict=True)
    return {
        "name": method.name,
        "inputs": [_value(value) for value in method.inputs],
        "input_names": list(method.signature.keywords.keys) if method.signature.keywords else [],
        "outputs": [_value(value) for value in method.outputs[: method.user_outputs]],
        "trainable": [{"name": name} | _tensor(value.layout, value.nbytes) for name, value in parameters],
        "keys_needed": [
            *({"name": value.name} | _tensor(value.layout, value.nbytes) for value in method.external),
            *({"name": blob.key} | _tensor(None, blob.size) for blob in method.blobs),
        ],
        "operators": method.operators,
        "backends": list(method.backends),
        "instructions": method.instructions,
        "arena_bytes": method.arena_bytes,
        "plan": _plan(program, method, is_export=is_export),
        "test_cases": sum(case.method == method.name for case in program.cases),
    }


def inspect(path: StrPath) -> Report:
    """Describes a program or a data file, without reading its weights or running it.

    Args:
        path: A `.pte`, `.bpte`, `.ptd` or `.safetensors` file, a checkpoint's folder, or an export's folder.

    Returns:
        A dict with `path`, `format` and `bytes`. A program adds `methods`, with the inputs, outputs, trainable
        parameters, operators and predicted memory of each. Data files add `keys`, and an export adds its settings as
        `export`. The memory is for the largest inputs, and under `one_row` for one sequence of an export.

    Raises:
        Error: If a file cannot be opened, is damaged, or has another format.
    """
    export = export_at(path)
    sources = [FileSource(file) for file in ([export.program] if export else checkpoint_files(path))]
    kind = sources[0].identify()
    extension = kind.extension
    report = Report(path=os.fsdecode(path), format=extension, bytes=sum(source.size for source in sources))
    if export:
        report["export"] = {"base": export.settings.base.name, "dtype": export.settings.dtype}
        report["export"] |= msgspec.structs.asdict(export.settings.lora)
    if export and export.packed_base:
        packed_keys = [_key(*item) for item in read_entries(_packed_base_of(export)).items()]
        encodings = sorted({key["encoding"] for key in packed_keys if "encoding" in key})
        report["export"] |= {"packed_base": export.packed_base, "encodings": encodings}
    if extension in ("pte", "bpte"):
        program = Program(sources[0], _packed_base_of(export), bundled=extension == "bpte")
        report["methods"] = [_method(program, method, is_export=bool(export)) for method in program.user_methods()]
    elif extension:
        entries = read_entries(sources)
        report["keys"] = [_key(name, entry) for name, entry in entries.items()]
    else:
        raise Error(f"cannot inspect {sources[0].name!r}: it is {kind.description}", Code.INVALID_PROGRAM)
    return report


def plan_text(path: StrPath, method_name: str | None) -> str:
    """The steps of one method, or of all. It needs neither torch nor the data files."""
    export = export_at(path)
    source = FileSource(export.program if export else path)
    program = Program(source, _packed_base_of(export), bundled=source.identify().extension == "bpte")
    if program.delegated:
        raise Error(
            f"{program.name!r} has delegates, so ExecuTorch's runtime runs it, with no plan", Code.NOT_SUPPORTED
        )
    sections = []
    for method in program.user_methods() if method_name is None else [program.method(method_name)]:
        steps = go.print_plan(program.handle, program.data_map(), _request_for(method))
        text = f"method {printable(method.name)}\n{steps}"
        uncommon = _planning.uncommon_operators([method])
        if uncommon:
            text += (
                f"This plan was made without the schemas of {quoted(sorted(uncommon))}. If those write to an argument, "
                "the plan that runs has other steps.\n"
            )
        sections.append(text)
    return "\n".join(sections)
