"""Reads named data."""

import collections
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from executorch_go._errors import BadKeyError, Code, Error
from executorch_go._files import memory
from executorch_go._files.destination import require_suited, writable_bytes
from executorch_go._files.loaders import Closing, DataPaths, sources_of
from executorch_go._files.source import FileSource, Range, Source, Sources
from executorch_go._layout import TensorLayout
from executorch_go._native import go
from executorch_go._native.runtime import Handle

if TYPE_CHECKING:
    import torch

Loaded: TypeAlias = "torch.Tensor | memoryview"
_WEIGHT_DTYPES = ("float32", "bfloat16", "float16")


class Entry(NamedTuple):
    layout: TensorLayout | None
    range: Range

    def load(self) -> Loaded:
        """A value that may be written to, with no effect on anything else."""
        source, offset, size = self.range
        return self.over(source.load(offset, size, private=True, alignment=self.alignment()))

    def tensor(self) -> "torch.Tensor":
        value = self.load()
        if isinstance(value, memoryview):
            raise Error(
                f"{self.range.source.name!r} holds an opaque blob where a tensor is needed", Code.INVALID_EXTERNAL_DATA
            )
        return value

    def alignment(self) -> int:
        if self.layout is None:
            return 1
        from executorch_go._files import tensors

        return tensors.dtype_named(self.layout.dtype).itemsize

    def weight_alignment(self) -> int:
        """The alignment below which a frozen weight is copied.

        Older safetensors files, such as GPT-2's, align nothing. Products and lookups take their matrices as they lie,
        as they do under transformers.
        """
        is_matrix = self.layout is not None and len(self.layout.sizes) == 2 and self.layout.dtype in _WEIGHT_DTYPES
        return 1 if is_matrix and isinstance(self.range.source, FileSource) else self.alignment()

    def over(self, data: memory.ByteArray) -> Loaded:
        if self.layout is None:
            return data.data
        from executorch_go._files import tensors

        return tensors.over(data, self.layout)


def open_map(sources: Sequence[Source]) -> Handle:
    handle = Handle(*sources)
    go.open_data(handle, [source.handle for source in sources])
    return handle


def entries_of(handle: Handle, sources: Sequence[Source]) -> dict[str, Entry]:
    ranges = Sources(sources)
    return {entry.key: Entry(entry.layout, ranges.range(entry.range)) for entry in go.data_entries(handle)}


def read_entries(paths: DataPaths | Source | Sequence[Source]) -> dict[str, Entry]:
    sources = sources_of(paths)
    return entries_of(open_map(sources), sources)


class DataMap(Closing):
    """Reads single keys from one or more data files, without loading the rest.

    It supports `in`, `len` and iteration over its keys. A `with` block closes it at the end.

    Args:
        paths: A path, a loader or a list of them. A path may name a `.ptd` file, a `.safetensors` file, a checkpoint's
            folder or an export's folder.

    Raises:
        Error: If a file cannot be opened or is not a valid data file, or two files have the same key.
    """

    def __init__(self, paths: DataPaths) -> None:
        sources = sources_of(paths)
        handle = open_map(sources)
        self._names = [source.name for source in sources]
        self._opened: tuple[Handle, dict[str, Entry]] | None = handle, entries_of(handle, sources)

    def _open(self) -> tuple[Handle, dict[str, Entry]]:
        opened = self._opened
        if opened is None:
            raise Error(f"{self!r} is closed", Code.INVALID_STATE)
        return opened

    def _entry(self, key: str) -> Entry:
        _, entries = self._open()
        if not isinstance(key, str) or key not in entries:
            raise BadKeyError(f"key {key!r} is not in {self!r}", Code.NOT_FOUND)
        return entries[key]

    def keys(self) -> list[str]:
        """Lists the keys of all the files.

        Raises:
            Error: If the map is closed.
        """
        return list(self._open()[1])

    def layout(self, key: str) -> TensorLayout | None:
        """Describes a key's tensor, without reading it.

        Args:
            key: The key to describe.

        Returns:
            The dtype, shape and memory order, or None if the key holds a blob.

        Raises:
            Error: If the map is closed.
            KeyError: If there is no such key.
        """
        return self._entry(key).layout

    def get(self, key: str) -> Loaded:
        """Loads the value of a key. Unlike `dict.get`, it raises if the key is missing.

        Args:
            key: The key to load.

        Returns:
            A CPU tensor, or a `memoryview` for a blob. Writing to it changes neither the file nor any other value.

        Raises:
            Error: If the map is closed, or the file cannot be read.
            KeyError: If there is no such key.
        """
        return self._entry(key).load()

    def load_into(self, key: str, destination: memory.BytesLike) -> None:
        """Copies a key's bytes into memory that you provide, with no conversion of dtype or memory order.

        Args:
            key: The key to read.
            destination: A writable, contiguous buffer or CPU tensor. If it is larger than the value, only its start is
                written.

        Raises:
            Error: If the map is closed, or the destination is too small, read-only, not contiguous or not on the CPU.
                Also if it would read the value's bytes as other numbers, by its dtype or its memory order.
            KeyError: If there is no such key.
            TypeError: If the destination is neither a tensor nor a buffer of numbers.
        """
        layout = self._entry(key).layout
        handle, _ = self._open()
        target = writable_bytes(destination)
        if layout is not None:
            require_suited(destination, layout, key)
        go.data_load_into(handle, key, memory.address_of(target), target.size)

    def close(self) -> None:
        """Releases the files. Values that were loaded stay valid."""
        self._opened = None

    def __contains__(self, key: object) -> bool:
        return key in self._open()[1]

    def __iter__(self) -> Iterator[str]:
        return iter(self._open()[1])

    def __len__(self) -> int:
        return len(self._open()[1])

    def __repr__(self) -> str:
        return f"DataMap({self._names!r})"


def load_ptd(path: DataPaths) -> dict[str, Loaded]:
    """Loads all the keys of one or more data files.

    The files are mapped into memory, so a value is read from disk when it is first used. Writing to a value changes
    neither the file nor any other value. Weights that `quantize` packed are expanded.

    Args:
        path: A path, a loader or a list of them. A path may name a `.ptd` file, a `.safetensors` file, a checkpoint's
            folder or an export's folder.

    Returns:
        A dict with a CPU tensor for each key, or a `memoryview` where the key holds a blob.

    Raises:
        Error: If a file cannot be opened or is not a valid data file, or two files have the same key.
    """
    return load_entries(read_entries(path))


def load_entries(entries: dict[str, Entry], *, weights_in_place: bool = False) -> dict[str, Loaded]:
    # One mapping serves a whole file, since a process may hold only so many. Only one key may own each byte.
    whole: dict[Source, memory.ByteArray] = {}
    shared: dict[Source, memory.ByteArray] = {}
    claimed: dict[Source, int] = collections.defaultdict(int)
    values: dict[str, Loaded] = {}
    for key, entry in sorted(entries.items(), key=lambda item: item[1].range.offset):
        source, offset, size = entry.range
        alignment = entry.weight_alignment() if weights_in_place else entry.alignment()
        if offset < claimed[source] or offset % alignment:
            values[key] = entry.load()
            continue
        if source not in whole:
            whole[source] = source.load(0, source.size, private=True)
            if weights_in_place and sys.platform == "linux" and isinstance(source, FileSource) and source.is_mapped:
                shared[source] = source.load(0, source.size, private=False)
        values[key], claimed[source] = entry.over(whole[source][offset : offset + size]), offset + size
        if weights_in_place and memory.is_tensor(weight := values[key]):
            from executorch_go._files import pages

            pages.note(weight, whole[source], offset, shared=shared.get(source))
    return {key: values[key] for key in entries}
