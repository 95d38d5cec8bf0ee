"""Writes named data."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import numpy.typing as npt
from tqdm import tqdm

from executorch_go import _fork, _progress
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files import memory
from executorch_go._files.datamap import Entry
from executorch_go._files.loaders import whole_number
from executorch_go._files.source import StrPath, expanded, wire_path
from executorch_go._layout import TensorLayout, memory_order
from executorch_go._native import go, jobs, messages
from executorch_go._native.runtime import Handle

if TYPE_CHECKING:
    import torch

# A quick comparison shows no bar.
_FLEETING_DELAY_SECONDS = 1


def make_folder(folder: StrPath) -> None:
    """Makes a folder with its parents. For a link that dangles, it makes what the link points to."""
    try:
        os.makedirs(os.path.realpath(expanded(folder)), exist_ok=True)
    except OSError as failure:
        raise Error(f"cannot create the folder {os.fspath(folder)!r}: {failure.strerror}", Code.ACCESS_FAILED) from None


def _describe_tensor(key: str, tensor: "torch.Tensor") -> tuple[messages.Item, object]:
    from executorch_go._files import tensors

    tensors.require_memory(tensor, f"key {key!r}")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    item = messages.Item(
        key,
        layout=tensors.layout_of(tensor),
        address=tensor.data_ptr(),
        size=tensor.numel() * tensor.itemsize,
        byte_strides=tuple(stride * tensor.itemsize for stride in tensor.stride()),
    )
    return item, tensor


def _describe_array(key: str, array: npt.NDArray[Any]) -> tuple[messages.Item, object]:
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise BadTypeError(f"key {key!r} has NumPy dtype {array.dtype}, which a .ptd cannot hold")
    # The view keeps the shape and the memory, whatever later happens to the array object.
    array = array.astype(array.dtype.newbyteorder("="), copy=False).view()
    dim_order = memory_order(array.shape, [stride // array.itemsize for stride in array.strides])
    item = messages.Item(
        key,
        layout=TensorLayout(array.dtype.name, array.shape, dim_order),
        address=memory.address_of(array),
        size=array.nbytes,
        byte_strides=array.strides,
    )
    return item, array


def describe(key: str, value: object) -> tuple[messages.Item, object]:
    """Tells Go where a value is, and returns what must stay alive for that to hold."""
    if isinstance(value, Entry):
        source, offset, size = value.range
        return messages.Item(key, value.layout, messages.Range(source.handle.number, offset, size)), source
    if memory.is_tensor(value):
        return _describe_tensor(key, value)
    if isinstance(value, np.ndarray | np.generic):
        return _describe_array(key, np.asarray(value))
    data = memory.readable(value, f"key {key!r} is not a tensor or an array, so it")
    return messages.Item(key, address=memory.address_of(data), size=data.size), data


class NamedDataStore:
    """Collects tensors and blobs, and writes them as `.ptd` files, one for each tag.

    Equal contents are stored once in a file. To write a dict as a single file, `save_ptd` is simpler.

    Args:
        alignment: Each value's offset in its file is a multiple of this many bytes.

    Raises:
        Error: If the alignment is not between 1 byte and 1 GiB.
    """

    def __init__(self, alignment: int = 128) -> None:
        self._handle = Handle()
        go.new_store(self._handle, whole_number(alignment, "the alignment"))
        self._values: dict[str, tuple[object, int]] = {}
        self._lock = _fork.ProcessLock()

    def add(self, key: str, value: object, *, alignment: int = 1, tag: str | None = None) -> None:
        """Adds a value under a key.

        A value in the CPU's memory is not read until `save`, so leave it unchanged until then. A key may be added again
        with the same contents and tag.

        Args:
            key: The name to store the value under.
            value: A tensor, a NumPy array, or a bytes-like object, which is stored as a blob.
            alignment: The value's offset in the file is a multiple of this, as well as of the store's alignment.
            tag: The name of the file for this value, without a folder. `.ptd` is appended if it is missing. The default
                is `_default_external_constant`.

        Raises:
            Error: If the key has other contents or another tag already, the tag is not a plain file name, the alignment
                is not between 1 byte and 1 GiB, or the tensor is sparse, nested, quantized or on the meta device.
            TypeError: If the key or the tag is not a string, or the value is of a type that cannot be stored.
        """
        for role, text in (("a key", key), ("a tag", "" if tag is None else tag)):
            if not isinstance(text, str):
                raise BadTypeError(f"{role} must be a str, not {type_name(text)}")
            if text != text.encode(errors="replace").decode():
                raise Error(f"{role} must be valid Unicode, and {text!r} is not")
        if whole_number(alignment, "the alignment") < 1:
            raise Error(f"key {key!r}: the alignment must be positive, not {alignment}")
        item, owner = describe(key, value)
        with self._lock.get():
            self._check_unmoved(key)
            try:
                go.store_add(self._handle, msgspec.structs.replace(item, alignment=int(alignment), tag=tag or ""))
            except Error as failure:
                named = str(failure).startswith("key ")
                raise Error(str(failure) if named else f"key {key!r}: {failure}", failure.code) from None
            self._values.setdefault(key, (owner, item.address))

    def save(self, folder: StrPath) -> list[Path]:
        """Writes a file `<tag>.ptd` for each tag. Either all of those files are replaced, or none is.

        Args:
            folder: The folder to write to. It is created if it does not exist.

        Returns:
            The paths of the files, in the order in which their tags were first used.

        Raises:
            Error: If the folder or a file cannot be written, or a tensor's memory has moved since it was added.
        """
        return [Path(expanded(folder), name) for name in self._save(folder, "folder")]

    def _check_unmoved(self, *keys: str) -> None:
        for key in keys:
            owner, address = self._values.get(key, (None, 0))
            if memory.is_tensor(owner) and owner.data_ptr() != address:
                raise Error(f"the tensor of key {key!r} was resized or moved after it was added")

    def _save(
        self, path: StrPath, form: str, progress: jobs.Progress | None = None, metadata: dict[str, str] | None = None
    ) -> Sequence[str]:
        with self._lock.get():
            self._check_unmoved(*self._values)
            saving = Handle(self)
            go.new_save(saving, self._handle, wire_path(path), form, metadata or {})
            return msgspec.json.decode(jobs.finish(saving, progress), type=list[str])


@contextlib.contextmanager
def progress_bar(total: int, *, shown: bool = True, fleeting: bool = False) -> Iterator[jobs.Progress]:
    """Gives the `progress` of a job of so many bytes. A fleeting bar comes late, and goes at the end."""
    delay = _FLEETING_DELAY_SECONDS if fleeting else 0
    interval = _progress.seconds_between_draws()
    with tqdm(
        total=total,
        unit="B",
        unit_scale=True,
        disable=not shown,
        delay=delay,
        leave=not fleeting,
        mininterval=interval,
        maxinterval=max(interval, 10),
    ) as bar:
        yield lambda done: bar.update(min(done, total) - bar.n)
        # Equal tensors are written once.
        bar.update(total - bar.n)


def store_of(mapping: Mapping[str, object], alignment: int = 128) -> NamedDataStore:
    if not isinstance(mapping, Mapping):
        raise BadTypeError(f"the first argument must map keys to values, and {type_name(mapping)} does not")
    store = NamedDataStore(alignment)
    for key, value in mapping.items():
        store.add(key, value)
    return store


def save_file(
    mapping: Mapping[str, object],
    path: StrPath,
    form: str,
    *,
    alignment: int = 128,
    progress: jobs.Progress | None = None,
    metadata: dict[str, str] | None = None,
) -> None:
    """`form` is "ptd" or "safetensors". `progress` is told the bytes written so far."""
    store_of(mapping, alignment)._save(path, form, progress, metadata)


def save_ptd(mapping: Mapping[str, object], path: StrPath, *, alignment: int = 128) -> None:
    """Writes a dict of tensors as one `.ptd` file.

    If it fails, any old file at the path is left whole. It is safe to save over a file that is loaded.

    Args:
        mapping: The values by their keys. Each is a tensor, a NumPy array, or a bytes-like object, which is stored as a
            blob.
        path: The file to write. Its folder must exist.
        alignment: Each value's offset in the file is a multiple of this many bytes.

    Raises:
        Error: If the file cannot be written, the alignment is not between 1 byte and 1 GiB, or a tensor is sparse,
            nested, quantized or on the meta device.
        TypeError: If `mapping` is not a mapping, a key is not a string, or a value is of a type that cannot be stored.
    """
    save_file(mapping, path, "ptd", alignment=alignment)


def write_bytes(data: memory.BytesLike, path: StrPath) -> None:
    view = memory.readable(data, "the data")
    go.write_file(wire_path(path), memory.address_of(view), view.size)
