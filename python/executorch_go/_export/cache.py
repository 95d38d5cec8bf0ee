"""Keeps traced programs, which depend on no weight's values."""

import contextlib
import hashlib
import importlib.metadata
import inspect
import os
import sys
from pathlib import Path

import msgspec
import platformdirs
from torch import nn

from executorch_go._errors import Error
from executorch_go._files import store
from executorch_go._files.source import expanded

FOLDER_VARIABLE = "EXECUTORCH_GO_CACHE"
_EXPORTERS = ("executorch", "peft", "torch", "transformers")
_DIGEST_BYTES = hashlib.sha256().digest_size


class CachedProgram:
    """Its file is a digest of the program, and then the program. A cache that fails only costs time."""

    def __init__(self, module: nn.Module, causes: object) -> None:
        """`causes` is all that shapes the graph, other than code."""
        versions = [importlib.metadata.version(package) for package in _EXPORTERS]
        our_code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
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
    in_force = {(each.__code__.co_name, each.__code__.co_code) for each in functions if inspect.isfunction(each)}
    return [sorted(Path(inspect.getfile(file)).read_bytes() for file in files), sorted(in_force)]
