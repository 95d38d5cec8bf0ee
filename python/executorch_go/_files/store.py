"""Writes named data."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from executorch_go import _fork, _native
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files import memory
from executorch_go._files.datamap import Entry
from executorch_go._files.layout import TensorLayout, memory_order
from executorch_go._files.loaders import whole_number
from executorch_go._files.source import StrPath, expanded, wire_path

if TYPE_CHECKING:
    import torch

_POLL_MILLISECONDS = 50


class TextFile(NamedTuple):
    path: StrPath
    text: str


def make_folder(folder: StrPath) -> None:
    """Makes a folder with its parents. For a link that dangles, it makes what the link points to."""
    try:
        os.makedirs(os.path.realpath(expanded(folder)), exist_ok=True)
    except OSError as failure:
        raise Error(f"cannot create the folder {os.fspath(folder)!r}: {failure.strerror}", Code.ACCESS_FAILED) from None


def _strided(dtype: str, sizes: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> dict[str, Any]:
    """`strides` count bytes."""
    layout = TensorLayout(dtype, sizes, memory_order(sizes, [stride // itemsize for stride in strides]))
    return {"layout": dataclasses.asdict(layout), "byte_strides": strides}


def _describe_tensor(key: str, tensor: "torch.Tensor") -> tuple[dict[str, Any], object]:
    from executorch_go._files import tensors

    tensors.require_memory(tensor, f"key {key!r}")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    item = _strided(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), strides, tensor.itemsize)
    return item | {"address": tensor.data_ptr(), "size": tensor.numel() * tensor.itemsize}, tensor


def _describe_array(key: str, array: npt.NDArray[Any]) -> tuple[dict[str, Any], object]:
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise BadTypeError(f"key {key!r} has NumPy dtype {array.dtype}, which a .ptd cannot hold")
    # The view pins the shape and the memory, whatever later happens to the array object.
    array = array.astype(array.dtype.newbyteorder("="), copy=False).view()
    item = _strided(array.dtype.name, array.shape, array.strides, array.itemsize)
    return item | {"address": memory.address_of(array), "size": array.nbytes}, array


def _describe(key: str, value: object) -> tuple[dict[str, Any], object]:
    """Tells Go where a value is, and returns what must stay alive for that to hold."""
    if isinstance(value, Entry):
        source, offset, size = value.range
        layout = value.layout and dataclasses.asdict(value.layout)
        return {"layout": layout, "range": [source.handle.number, offset, size]}, source
    if memory.is_tensor(value):
        return _describe_tensor(key, value)
    if isinstance(value, np.ndarray | np.generic):
        return _describe_array(key, np.asarray(value))
    data = memory.readable(value, f"key {key!r} is not a tensor or an array, so it")
    return {"address": memory.address_of(data), "size": data.size}, data


class NamedDataStore:
    """Collects tensors and blobs, and writes one .ptd for each tag. Equal bytes are stored once.

    Values are not copied: the store reads them when it saves.
    """

    def __init__(self, alignment: int = 128) -> None:
        self._handle = _native.Handle()
        _native.call("NewStore", self._handle.number, whole_number(alignment, "the alignment"))
        self._values: dict[str, tuple[object, int]] = {}
        self._lock = _fork.ProcessLock()

    def add(self, key: str, value: object, *, alignment: int = 1, tag: str | None = None) -> None:
        """Adds a tensor, a NumPy array or a bytes-like blob. Its file offset will be a multiple of `alignment`."""
        for role, text in (("a key", key), ("a tag", "" if tag is None else tag)):
            if not isinstance(text, str):
                raise BadTypeError(f"{role} must be a str, not {type_name(text)}")
            if text != text.encode(errors="replace").decode():
                raise Error(f"{role} must be valid Unicode, and {text!r} is not")
        if whole_number(alignment, "the alignment") < 1:
            raise Error(f"key {key!r}: the alignment must be positive, not {alignment}")
        item, owner = _describe(key, value)
        with self._lock.get():
            self._check_unmoved(key)
            try:
                request = _native.request(key=key, alignment=int(alignment), tag=tag, **item)
                _native.call("StoreAdd", self._handle.number, request)
            except Error as failure:
                named = str(failure).startswith("key ")
                raise Error(str(failure) if named else f"key {key!r}: {failure}", failure.code) from None
            self._values.setdefault(key, (owner, item.get("address", 0)))

    def save(self, folder: StrPath) -> list[Path]:
        """Writes `<tag>.ptd` files into a folder, each atomically, and returns their paths."""
        make_folder(folder)
        return [Path(path) for path in self._save(folder, "folder")]

    def _check_unmoved(self, *keys: str) -> None:
        for key in keys:
            owner, address = self._values.get(key, (None, 0))
            if memory.is_tensor(owner) and owner.data_ptr() != address:
                raise Error(f"the tensor of key {key!r} was resized or moved after it was added")

    def _save(
        self,
        path: StrPath,
        form: str,
        progress: Callable[[int], object] | None = None,
        companion: TextFile | None = None,
    ) -> list[str]:
        wire_companion = companion and {"path": wire_path(companion.path), "text": companion.text}
        request = _native.request(path=wire_path(path), format=form, companion=wire_companion)
        with self._lock.get():
            self._check_unmoved(*self._values)
            saving = _native.Handle(self)
            _native.call("NewSave", saving.number, self._handle.number, request)
            try:
                # Returning to Python now and then lets it see Ctrl-C.
                while True:
                    status = _native.call("AwaitSave", saving.number, _POLL_MILLISECONDS)
                    if progress:
                        progress(status["written"])
                    if status["done"]:
                        return [os.path.join(expanded(path), os.path.basename(name)) for name in status["paths"] or []]
            finally:
                saving.release()


def save_file(
    mapping: Mapping[str, object],
    path: StrPath,
    form: str,
    *,
    alignment: int = 128,
    progress: Callable[[int], object] | None = None,
    companion: TextFile | None = None,
) -> None:
    """`form` is "ptd" or "safetensors". `progress` is told the bytes written so far.

    The companion is written if the data is, even after Ctrl-C.
    """
    if not isinstance(mapping, Mapping):
        raise BadTypeError(f"the first argument must map keys to values, and {type_name(mapping)} does not")
    store = NamedDataStore(alignment)
    for key, value in mapping.items():
        store.add(key, value)
    store._save(path, form, progress, companion)


def save_ptd(mapping: Mapping[str, object], path: StrPath, *, alignment: int = 128) -> None:
    """Writes tensors, NumPy arrays and bytes as one .ptd. If it fails, the old file is left whole."""
    save_file(mapping, path, "ptd", alignment=alignment)


def write_bytes(data: memory.BytesLike, path: StrPath) -> None:
    view = memory.readable(data, "the data")
    _native.call("WriteFile", json.dumps(wire_path(path)), memory.address_of(view), view.size)
