"""A Go loader, which stays open for as long as anything refers to it."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files import memory
from executorch_go._native import go, messages
from executorch_go._native.runtime import Handle

StrPath: TypeAlias = str | os.PathLike[str]


def expanded(path: StrPath) -> str:
    """Checks a user's path, and reads a leading `~` as a shell would."""
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"a path must be a str or os.PathLike, not {type_name(path)}")
    text = os.fsdecode(path)
    if "\0" in text:
        raise Error(f"the path {text!r} holds a null character", Code.ACCESS_FAILED)
    return os.path.expanduser(text)


def wire_path(path: StrPath) -> bytes:
    return os.fsencode(expanded(path))


class Source:
    name: str
    size: int
    handle: Handle

    def check_unchanged(self) -> None:
        """Raises if the bytes are known to differ from those that were loaded."""

    def load(self, offset: int, size: int, *, private: bool, alignment: int = 1) -> memory.ByteArray:
        """Only private bytes may be written to, or handed to a user."""
        buffer = Handle(self._memory())
        address = go.load(buffer, self.handle, offset, size, alignment=alignment, private=private)
        return memory.at_address(address, size, buffer)

    def load_into(self, offset: int, destination: memory.ByteArray) -> None:
        go.load_into(self.handle, offset, memory.address_of(destination), destination.size)

    def identify(self) -> messages.Format:
        return go.identify(self.handle)

    def _memory(self) -> object:
        return None


class FileSource(Source):
    def __init__(self, path: StrPath, mmap_mode: int | None = 0) -> None:
        request = messages.OpenRequest(wire_path(path), mmap_mode)
        self.handle = Handle()
        self._opened = go.open_file(self.handle, request)
        self._mode = mmap_mode
        self.is_mapped = mmap_mode is not None
        self.name = os.fsdecode(path)
        self.size = self._opened.size
        self.path = os.path.realpath(expanded(path))

    def check_unchanged(self) -> None:
        # This stays out of Go so that it works in a forked child. Windows denies writers while a file is open.
        if sys.platform != "win32":
            now = os.fstat(self._opened.descriptor)
            if now.st_size != self.size or now.st_mtime_ns != self._opened.modified:
                raise Error(f"{self.name!r} changed since it was loaded; load it again", Code.INVALID_STATE)

    def is_still_at_path(self) -> bool:
        """Saving puts a new file at a path, and leaves the one that is open as it was."""
        try:
            now = os.stat(self.path)
        except OSError:
            return False
        if sys.platform == "win32":
            return now.st_size == self.size and now.st_mtime_ns == self._opened.modified
        return os.path.samestat(now, os.fstat(self._opened.descriptor))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        self.check_unchanged()
        return FileSource, (self.path, self._mode)


class BufferSource(Source):
    def __init__(self, data: memory.BytesLike, name: str = "<buffer>") -> None:
        self._data = memory.readable(data, "the buffer")
        self.name = name
        self.size = self._data.size
        self.handle = Handle(self._data)
        go.open_memory(self.handle, name, memory.address_of(self._data), self.size)

    def _memory(self) -> object:
        return self._data

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return BufferSource, (self._data.tobytes(), self.name)


class PackedSource(Source):
    """The elements of a packed matrix, which Go expands as they are read."""

    def __init__(self, blob_source: Source, blob: messages.Range) -> None:
        self.handle = Handle(blob_source)
        self.described = go.open_packed(self.handle, blob)
        self.blob_source = blob_source
        self.stored_size = blob.size
        self.name = blob_source.name
        self.size = self.described.size


class Range(NamedTuple):
    source: Source
    offset: int
    size: int

    def read(self) -> bytes:
        return self.source.load(self.offset, self.size, private=True).tobytes()


class Sources:
    """Finds the source of a range that Go describes."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._by_handle = {source.handle.number: source for source in sources}
        self._packed: dict[messages.Range, PackedSource] = {}

    def range(self, described: messages.Range) -> Range:
        source = self._by_handle[described.source]
        if not described.packed:
            return Range(source, described.offset, described.size)
        if described not in self._packed:
            self._packed[described] = PackedSource(source, described)
        return Range(self._packed[described], 0, self._packed[described].size)

    def check_unchanged(self) -> None:
        for source in self._by_handle.values():
            source.check_unchanged()
