"""The public data loaders."""

import enum
import operator
import os
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeAlias

from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files import memory
from executorch_go._files.destination import writable_bytes
from executorch_go._files.exports import export_at
from executorch_go._files.source import BufferSource, FileSource, Source, StrPath, expanded, wire_path
from executorch_go._native import go

if TYPE_CHECKING:
    from typing_extensions import Self


class MmapMode(enum.IntEnum):
    """How `MmapDataLoader` keeps the pages of a file in memory. The numbers are ExecuTorch's.

    Attributes:
        NO_LOCK: Pages are read when they are first used, and the system may evict them.
        LOCK: Loaded ranges are locked in memory. If the system refuses that, loading raises an `Error`.
        LOCK_IGNORE_ERRORS: Loaded ranges are locked in memory if the system allows it.
        ADVISE: The system is asked to read loaded ranges ahead of their use.
    """

    NO_LOCK = 0
    LOCK = 1
    LOCK_IGNORE_ERRORS = 2
    ADVISE = 3


class Closing:
    """Makes a class with a close method a context manager."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()


def whole_number(value: Any, role: str) -> int:
    """Checks that a number can cross into Go."""
    try:
        number = operator.index(value)
    except TypeError:
        raise BadTypeError(f"{role} must be an integer, not {type_name(value)}") from None
    if not -(2**63) <= number < 2**63:
        raise Error(f"{role} {number} does not fit in 64 bits")
    return number


class PyDataLoader(Closing):
    """The base class of `MmapDataLoader`, `FileDataLoader` and `BufferDataLoader`, which read ranges of bytes.

    A loader can stand wherever the path of a data file can, and is safe to use from several threads. A `with` block
    closes it at the end.
    """

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._source: Source | None = source

    def _open(self) -> Source:
        source = self._source
        if source is None:
            raise Error(f"the loader of {self._name!r} is closed", Code.INVALID_STATE)
        return source

    def size(self) -> int:
        """Returns the size of the file or buffer in bytes.

        Raises:
            Error: If the loader is closed.
        """
        return self._open().size

    def load(self, offset: int, size: int) -> memoryview:
        """Loads a range of bytes.

        Args:
            offset: The position of the first byte.
            size: The number of bytes.

        Returns:
            A read-only view, which stays valid after the loader is closed.

        Raises:
            Error: If the loader is closed, or the range is out of bounds or cannot be read. With `MmapMode.LOCK`, also
                if it cannot be locked.
            TypeError: If the offset or the size is not an integer.
        """
        source = self._open()
        # Other libraries can write through a read-only view. In a shared mapping, that would end the process.
        private = isinstance(source, FileSource)
        data = source.load(whole_number(offset, "the offset"), whole_number(size, "the size"), private=private)
        return data.data.toreadonly()

    def load_into(self, offset: int, destination: memory.BytesLike) -> None:
        """Reads a range of bytes straight into memory that you provide.

        Args:
            offset: The position of the first byte.
            destination: A writable, contiguous buffer or CPU tensor. All of it is filled.

        Raises:
            Error: If the loader is closed, the range is out of bounds or cannot be read, or the destination is
                read-only, not contiguous or not on the CPU.
            TypeError: If the offset is not an integer, or the destination is neither a tensor nor a buffer of numbers.
        """
        self._open().load_into(whole_number(offset, "the offset"), writable_bytes(destination))

    def close(self) -> None:
        """Releases the file or buffer. Views and modules that were made from the loader stay valid."""
        self._source = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"


class MmapDataLoader(PyDataLoader):
    """A `PyDataLoader` that maps a file into memory, so that large ranges are not copied.

    Args:
        path: The file to open.
        mode: How the pages are kept in memory: an `MmapMode`, or its name in upper or lower case.

    Raises:
        Error: If the file cannot be opened, or the mode is unknown.
    """

    def __init__(self, path: StrPath, mode: MmapMode | str = MmapMode.NO_LOCK) -> None:
        try:
            known = MmapMode[mode.upper()] if isinstance(mode, str) else MmapMode(mode)
        except (KeyError, ValueError):
            raise Error(f"unknown mode {mode!r}; the modes are {[m.name.lower() for m in MmapMode]}") from None
        super().__init__(FileSource(path, int(known)))


class FileDataLoader(PyDataLoader):
    """A `PyDataLoader` that reads each range of a file into new memory.

    Args:
        path: The file to open.

    Raises:
        Error: If the file cannot be opened.
    """

    def __init__(self, path: StrPath) -> None:
        super().__init__(FileSource(path, None))


class BufferDataLoader(PyDataLoader):
    """A `PyDataLoader` over bytes that are in memory already.

    Args:
        data: Any bytes-like object. The loader keeps it alive, and copies it only if it is not contiguous.

    Raises:
        TypeError: If the data is not bytes-like.
    """

    def __init__(self, data: memory.BytesLike) -> None:
        super().__init__(BufferSource(data))


DataPaths: TypeAlias = StrPath | PyDataLoader | Sequence[StrPath | PyDataLoader] | None


def source_of(item: object) -> Source:
    """Opens a path, a loader or a bytes-like object."""
    if isinstance(item, PyDataLoader):
        return item._open()
    if isinstance(item, Source):
        return item
    if isinstance(item, str | os.PathLike):
        return FileSource(item)
    try:
        return BufferSource(item)
    except BadTypeError:
        raise BadTypeError(f"expected a path, a loader or a bytes-like object, not {type_name(item)}") from None


def items_of(data: object) -> list[object]:
    if data is None:
        return []
    return list(data) if isinstance(data, list | tuple | set | Iterator) else [data]


def sources_of(data: object) -> list[Source]:
    """Opens nothing, one item or several. A checkpoint stands for its shards, and an export for all its data."""
    return [source_of(file) for item in _without_exports(items_of(data)) for file in _files_of(item)]


def _without_exports(items: list[object]) -> list[object]:
    """An export takes its base from the other items if they hold it."""
    for position, item in enumerate(items):
        export = export_at(item)
        if export:
            before, after = items[:position], _without_exports(items[position + 1 :])
            if (before or after) and export.base_or(before + after).has_keys:
                return [*export.own_data, *before, *after]
            return [*before, *export.data_over([]), *after]
    return items


def _files_of(item: object) -> Sequence[object]:
    return checkpoint_files(item) if isinstance(item, str | os.PathLike) else [item]


def checkpoint_files(path: StrPath) -> list[StrPath]:
    files = go.checkpoint_files(wire_path(path))
    # Messages name a single file as the user did.
    return [path] if files == [wire_path(path)] else list(map(os.fsdecode, files))


def with_export(path: Any, data: object) -> tuple[Any, object]:
    """Turns an export's folder into its program and data. Data that is given with one stands in for its base."""
    export = export_at(path)
    if export:
        return export.program, export.data_over(items_of(data))
    if isinstance(path, str | os.PathLike) and os.path.isdir(expanded(path)):
        raise Error(
            f"{expanded(path)!r} is a folder, not a file, and has no {go.tables().export_files.record}; "
            "`executorch-go export` makes a folder to load of a checkpoint",
            Code.ACCESS_FAILED,
        )
    return path, data
