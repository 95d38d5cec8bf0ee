"""Describes a file without reading its weights."""

import dataclasses
import html
import os
import textwrap
from collections.abc import Iterator
from typing import Any

import msgspec
from tabulate import tabulate

from executorch_go import _planning
from executorch_go._errors import Code, Error
from executorch_go._files.datamap import Entry, read_entries
from executorch_go._files.exports import ExportFolder, export_at
from executorch_go._files.loaders import checkpoint_files
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource, PackedSource, StrPath
from executorch_go._layout import TensorLayout
from executorch_go._native import go
from executorch_go._native.messages import Method, PlanRequest, Value, Variant
from executorch_go._text import byte_count, mebibytes, printable, quoted, shaped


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


def _plan(program: Program, method: Method) -> dict[str, Any] | None:
    """None for a method that has delegates, or that cannot run. `verify` says why."""
    try:
        summary = go.summarize_plan(program.handle, program.data_map(), _request_for(method))
    except Error:
        return None
    return {
        "steps": summary.steps,
        "fused": summary.fused,
        "peak_bytes": summary.peak,
        "least_peak_bytes": summary.least_peak,
        "mapped_bytes": summary.weights.bytes,
        "least_mapped_bytes": summary.weights.bytes_at_once,
    }


def _method(program: Program, method: Method) -> dict[str, Any]:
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
        "plan": _plan(program, method),
        "test_cases": sum(case.method == method.name for case in program.cases),
    }


def _shape(item: dict[str, Any]) -> str:
    if "dtype" not in item:
        return str(item.get("kind", "blob"))
    packing = f", packed as {item['encoding']}" if "encoding" in item else ""
    return shaped(item["dtype"], item["sizes"]) + (" at most" if item.get("dynamic") else packing)


def _setting(value: object) -> str:
    return textwrap.shorten(quoted(value), width=100) if isinstance(value, list) else str(value)


def _tensor_rows(items: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    return [(item["name"], _shape(item), byte_count(item["bytes"])) for item in items]


def _memory(private: int, mapped: int) -> str:
    return f"{mebibytes(private)} private; with the weights, {mebibytes(private + mapped)} resident beside torch"


def _plan_rows(plan: dict[str, Any]) -> list[tuple[str, ...]]:
    return [
        ("steps", str(plan["steps"])),
        *((f"fused: {kernel}", str(count)) for kernel, count in plan["fused"].items()),
        ("predicted peak, at the largest inputs", _memory(plan["peak_bytes"], plan["mapped_bytes"])),
        ("least memory_limit for those", _memory(plan["least_peak_bytes"], plan["least_mapped_bytes"])),
    ]


class Report(dict[str, Any]):
    """Plain data, as `executorch-go inspect --json` prints it, that shows itself as tables."""

    def _sections(self) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
        yield self["path"], [("format", self["format"]), ("size", byte_count(self["bytes"]))]
        yield "export", [(name, _setting(value)) for name, value in self.get("export", {}).items()]
        yield "keys", _tensor_rows(self.get("keys", []))
        for method in self.get("methods", []):
            title = f"method {method['name']}"
            facts: list[tuple[str, ...]] = [
                *(
                    (f"{role} {i}", _shape(item))
                    for role in ("input", "output")
                    for i, item in enumerate(method[f"{role}s"])
                ),
                *([("input names", quoted(method["input_names"]))] if method["input_names"] else []),
                *(("backend", name) for name in method["backends"]),
                ("instructions", str(method["instructions"])),
                ("arenas in ExecuTorch", byte_count(method["arena_bytes"])),
            ]
            yield title, facts + [("test cases", str(method["test_cases"]))] * (self["format"] == "bpte")
            yield f"{title}: plan", _plan_rows(method["plan"]) if method["plan"] else []
            yield f"{title}: trainable parameters", _tensor_rows(method["trainable"])
            yield f"{title}: keys needed", _tensor_rows(method["keys_needed"])
            yield f"{title}: operators", [(name, str(count)) for name, count in method["operators"].items()]

    def _tables(self, style: str) -> Iterator[tuple[str, str]]:
        for title, rows in self._sections():
            if rows:
                cells = [[printable(cell) for cell in row] for row in rows]
                yield printable(title), tabulate(cells, tablefmt=style, disable_numparse=True)

    def __repr__(self) -> str:
        return "\n\n".join(f"{title}\n{table}" for title, table in self._tables("simple"))

    def _repr_html_(self) -> str:
        # Jupyter would typeset text between dollar signs.
        tables = "\n".join(f"<h4>{html.escape(title)}</h4>\n{table}" for title, table in self._tables("html"))
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'


def inspect(path: StrPath) -> Report:
    """Describes a program or a data file, without reading its weights or running it.

    Args:
        path: A `.pte`, `.bpte`, `.ptd` or `.safetensors` file, a checkpoint's folder, or an export's folder.

    Returns:
        A dict of plain data, the same that `executorch-go inspect --json` prints, which shows as tables when it is
        printed. It has `path`, `format` and `bytes`. A program adds `methods`, with the inputs, outputs, trainable
        parameters, operators and predicted memory of each. Data files add `keys`, and an export adds its settings as
        `export`.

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
        report["methods"] = [_method(program, method) for method in program.user_methods()]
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
