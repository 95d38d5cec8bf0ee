"""A Go loader, which stays open for as long as anything refers to it."""

import base64
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from executorch_go import _native
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files import memory

StrPath: TypeAlias = str | os.PathLike[str]


def expanded(path: StrPath) -> str:
    """Checks a user's path, and reads a leading `~` as a shell would."""
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"a path must be a str or os.PathLike, not {type_name(path)}")
    text = os.fsdecode(path)
    if "\0" in text:
        raise Error(f"the path {text!r} holds a null character", Code.ACCESS_FAILED)
    return os.path.expanduser(text)


def wire_path(path: StrPath) -> str:
    """Paths cross as base64, since they need not be UTF-8."""
    return base64.b64encode(os.fsencode(expanded(path))).decode()


class Source:
    name: str
    size: int
    handle: _native.Handle

    def check_unchanged(self) -> None:
        """Raises if the bytes are known to differ from those that were loaded."""

    def load(self, offset: int, size: int, *, private: bool, alignment: int = 1) -> memory.ByteArray:
        """Only private bytes may be written to, or handed to a user."""
        buffer = _native.Handle(self._memory())
        address = _native.call("Load", buffer.number, self.handle.number, offset, size, alignment, private)
        return memory.at_address(address, size, buffer)

    def load_into(self, offset: int, destination: memory.ByteArray) -> None:
        _native.call("LoadInto", self.handle.number, offset, memory.address_of(destination), destination.size)

    def identify(self) -> tuple[str, str]:
        """The format's extension, empty if it is none of ours, and words for what the source is."""
        extension, words = _native.call("Identify", self.handle.number)
        return extension, words

    def _memory(self) -> object:
        return None


class FileSource(Source):
    def __init__(self, path: StrPath, mmap_mode: int | None = 0) -> None:
        request = _native.request(path=wire_path(path), mode=mmap_mode)
        self.handle = _native.Handle()
        opened = _native.call("OpenFile", self.handle.number, request)
        self.name, self.size = os.fsdecode(path), opened["size"]
        self.path, self._mode = os.path.realpath(expanded(path)), mmap_mode
        self._descriptor, self._modified = opened["descriptor"], opened["modified"]

    def check_unchanged(self) -> None:
        # This stays out of Go so that it works in a forked child. Windows denies writers while a file is open.
        if sys.platform != "win32":
            now = os.fstat(self._descriptor)
            if now.st_size != self.size or now.st_mtime_ns != self._modified:
                raise Error(f"{self.name!r} changed since it was loaded; load it again", Code.INVALID_STATE)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        self.check_unchanged()
        return FileSource, (self.path, self._mode)


class BufferSource(Source):
    def __init__(self, data: memory.BytesLike, name: str = "<buffer>") -> None:
        self._data = memory.readable(data, "the buffer")
        self.name, self.size = name, self._data.size
        self.handle = _native.Handle(self._data)
        _native.call("OpenMemory", self.handle.number, name, memory.address_of(self._data), self.size)

    def _memory(self) -> object:
        return self._data

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return BufferSource, (self._data.tobytes(), self.name)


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

    def range(self, wire: list[int]) -> Range:
        return Range(self._by_handle[wire[0]], wire[1], wire[2])

    def check_unchanged(self) -> None:
        for source in self._by_handle.values():
            source.check_unchanged()
