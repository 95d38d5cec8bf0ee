"""Keeps traced programs, which depend on no weight's values."""

import contextlib
import hashlib
import importlib.metadata
import inspect
import numbers
import os
import sys
import types
from collections.abc import Iterable, Set
from functools import partial
from pathlib import Path

import msgspec
import platformdirs
from torch import Tensor, nn

from executorch_go._errors import Error
from executorch_go._files import store
from executorch_go._files.source import expanded

FOLDER_VARIABLE = "EXECUTORCH_GO_CACHE"
_EXPORTERS = ("executorch", "peft", "torch", "transformers")
_LIBRARIES = {
    *_EXPORTERS,
    *sys.stdlib_module_names,
    "accelerate",
    "executorch_go",
    "huggingface_hub",
    "typing_extensions",
}
_OUR_FOLDERS = (Path(__file__).parent, Path(__file__).parents[1] / "models")
_DIGEST_BYTES = hashlib.sha256().digest_size


class CachedProgram:
    """Its file is a digest of the program, and then the program. A cache that fails only costs time."""

    def __init__(self, module: nn.Module, causes: object) -> None:
        """`causes` is all that shapes the graph, other than code."""
        versions = [importlib.metadata.version(package) for package in _EXPORTERS]
        our_code = [path.read_bytes() for folder in _OUR_FOLDERS for path in sorted(folder.glob("*.py"))]
        name = hashlib.sha256(msgspec.json.encode([causes, versions, our_code, _code_of(module)])).hexdigest()
        folder = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("executorch_go")
        self._path = Path(expanded(folder), "graphs", name)

    def read(self) -> bytes | None:
        try:
            kept = self._path.read_bytes()
        except OSError:
            return None
        digest, program = kept[:_DIGEST_BYTES], kept[_DIGEST_BYTES:]
        return program if hashlib.sha256(program).digest() == digest else None

    def write(self, program: bytes) -> None:
        with contextlib.suppress(Error):
            store.make_folder(self._path.parent)
            store.write_bytes(hashlib.sha256(program).digest() + program, self._path)


def _code_of(model: nn.Module) -> list[object]:
    """Tells an edited or patched transformers from its release, by its source files and the functions in force."""
    classes = {each for layer in model.modules() for each in type(layer).__mro__}
    files = {sys.modules[each.__module__] for each in classes if each.__module__.startswith("transformers.models.")}
    functions = [vars(each).get("forward") for each in classes]
    functions += [member for file in files for member in vars(file).values()]
    functions += [vars(layer).get("forward") for layer in model.modules()]
    in_force = {_behaviour_of(each) for each in functions if inspect.isroutine(each) or isinstance(each, partial)}
    return [sorted(Path(inspect.getfile(file)).read_bytes() for file in files), sorted(in_force)]


def _behaviour_of(value: object, within: tuple[object, ...] = ()) -> str:
    """A function's code with the names, constants, defaults and variables that it uses. Alike in every process."""
    if any(value is outer for outer in within):
        return ""
    parts = _parts_of(value)
    if parts is None:
        is_plain = isinstance(value, str | bytes | numbers.Number | Tensor | None)
        return repr(value) if is_plain else getattr(value, "__name__", type(value).__name__)
    described = [_behaviour_of(part, (*within, value)) for part in parts]
    return hashlib.sha256(repr(sorted(described) if isinstance(value, Set) else described).encode()).hexdigest()


def _parts_of(value: object) -> Iterable[object] | None:
    match value:
        case types.FunctionType():
            return [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values(), *_variables_of(value)]
        case types.CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case types.MethodType():
            return [value.__func__]
        case partial():
            return [value.func, value.args, tuple(value.keywords.items())]
        case tuple() | frozenset():
            return value
        case _:
            return None


def _variables_of(function: types.FunctionType) -> list[object]:
    enclosed = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    scope = function.__globals__
    # A library's own globals are covered by its version.
    if scope.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return enclosed
    return enclosed + [scope[name] for name in function.__code__.co_names if name in scope]
