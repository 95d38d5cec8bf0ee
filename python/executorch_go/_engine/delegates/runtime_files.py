"""Gives ExecuTorch's runtime a program and its data as it wants them: two files, which it maps."""

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from executorch_go._errors import Code, Error
from executorch_go._files import store
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource, Source


@contextlib.contextmanager
def paths_of(program: Program, adapter: Mapping[str, Tensor], owner: object) -> Iterator[list[str]]:
    """The user's own files where those will do, and else temporary ones. `adapter` replaces some of the data."""
    program_path = _path_of(program.source) if program.range.size == program.source.size else None
    is_plain = len(program.data) == 1 and not adapter and not program.unreadable_data()
    data_path = _path_of(program.data[0]) if is_plain else None
    with contextlib.ExitStack() as stack:
        if program_path is None:
            program_path = str(stack.enter_context(_folder(owner)) / "model.pte")
            source, offset, size = program.range
            store.write_bytes(source.load(offset, size, private=False), program_path)
        if data_path is None and program.data:
            data_path = str(stack.enter_context(_folder(owner)) / "merged.ptd")
            store.save_ptd({**program.entries(), **adapter}, data_path)
        yield [program_path, *([data_path] if data_path else [])]


def _path_of(source: Source) -> str | None:
    """None unless a path still leads to the bytes that were verified, and the runtime can spell it."""
    if isinstance(source, FileSource) and source.is_still_at_path() and source.path.isprintable():
        return source.path
    return None


@contextlib.contextmanager
def _folder(owner: object) -> Iterator[Path]:
    """It goes as soon as its files are open, or with its owner where that cannot be."""
    try:
        folder = tempfile.mkdtemp(prefix="executorch_go-")
    except OSError as failure:
        raise Error(f"cannot make a temporary folder for ExecuTorch's runtime: {failure}", Code.ACCESS_FAILED) from None
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
