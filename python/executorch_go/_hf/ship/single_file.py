"""Puts a program's data into the program, for runners that take no data file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from executorch.exir import schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

from executorch_go._files import store
from executorch_go._files.datamap import Entry, read_entries

# That of the exporter's own data files.
_ALIGNMENT = 128


def write(program: Path, data: Sequence[Path], path: Path) -> None:
    parsed = deserialize_pte_binary(program.read_bytes())
    entries = read_entries(data)
    _make_constants(parsed.program, entries)
    # XNNPACK asks for its weights by name, and they are the entries without a layout.
    named = NamedDataStore()
    if parsed.named_data is not None:
        named.merge_named_data_store(parsed.named_data)
    for key, entry in entries.items():
        if entry.layout is None:
            named.add_named_data(key, entry.range.read(), alignment=_ALIGNMENT)
    parsed.named_data = named.get_named_data_store_output()
    store.write_bytes(bytes(serialize_pte_binary(parsed, extract_delegate_segments=True)), path)


def _make_constants(program: schema.Program, entries: Mapping[str, Entry]) -> None:
    # Index 0 stands for no data.
    constants = program.constant_buffer = program.constant_buffer or [schema.Buffer(b"")]
    for value in (value.val for method in program.execution_plan for value in method.values):
        info = value.extra_tensor_info if isinstance(value, schema.Tensor) else None
        if info is not None and info.location == schema.TensorDataLocation.EXTERNAL:
            info.location = schema.TensorDataLocation.SEGMENT
            value.data_buffer_idx = len(constants)
            constants.append(schema.Buffer(entries[info.fully_qualified_name].range.read()))
