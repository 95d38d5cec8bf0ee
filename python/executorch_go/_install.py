"""Makes imports of ExecuTorch's loader modules resolve to this package."""

import importlib
import importlib.machinery
import sys
import threading
from types import ModuleType

_BINDINGS, _TRAINING = "executorch.extension.pybindings", "executorch.extension.training"
# Parents come before their children.
_REPLACED = {
    f"{_BINDINGS}.portable_lib": "executorch_go",
    f"{_BINDINGS}._portable_lib": "executorch_go",
    f"{_BINDINGS}._C": "executorch_go",
    f"{_BINDINGS}.data_loader": "executorch_go",
    "executorch.runtime": "executorch_go.runtime",
    _TRAINING: "executorch_go",
    f"{_TRAINING}.pybindings._training_lib": "executorch_go",
    f"{_TRAINING}.pybindings._training_module": "executorch_go",
}

_lock = threading.RLock()
# What each changed entry of sys.modules held before, or None.
_displaced: dict[str, ModuleType | None] = {}


def _place(name: str, module: ModuleType | None) -> None:
    parent_name, _, child = name.rpartition(".")
    attributes = vars(sys.modules[parent_name]) if sys.modules.get(parent_name) else {}
    if module is None:
        sys.modules.pop(name, None)
        attributes.pop(child, None)
    else:
        sys.modules[name] = attributes[child] = module


def _new_module(name: str) -> ModuleType:
    """It finds the same submodules as the real one, where ExecuTorch is installed."""
    parent_name = name.rpartition(".")[0]
    real = importlib.machinery.PathFinder.find_spec(name, _package(parent_name).__path__) if parent_name else None
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = list((real and real.submodule_search_locations) or [])
    module = ModuleType(name)
    module.__spec__, module.__path__ = spec, spec.submodule_search_locations
    _displaced.setdefault(name, sys.modules.get(name))
    _place(name, module)
    return module


def _package(name: str) -> ModuleType:
    if name not in sys.modules and "." in name:
        _package(name.rpartition(".")[0])
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return _new_module(name)


class Installation:
    """Undoes install() at the end of a `with` block."""

    def __init__(self, nested: bool) -> None:
        self._nested = nested

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if not self._nested:
            uninstall()


def install() -> Installation:
    """Makes later imports of ExecuTorch's loaders, runtime and training module give this package's instead.

    Use it for code whose imports you cannot edit. ExecuTorch need not be installed. Names that other modules have
    imported already stay as they are.

    Returns:
        A context manager that calls `uninstall` at the end of a `with` block, unless the imports were redirected before
        this call. Without a `with` block, they stay redirected until you call `uninstall`.
    """
    with _lock:
        if _displaced:
            return Installation(nested=True)
        for name, ours in _REPLACED.items():
            source = importlib.import_module(ours)
            vars(_new_module(name)).update({key: getattr(source, key) for key in source.__all__})
        return Installation(nested=False)


def uninstall() -> None:
    """Undoes `install` for later imports. It does nothing if `install` is not in effect."""
    with _lock:
        while _displaced:
            _place(*_displaced.popitem())


def import_real(*names: str) -> list[ModuleType]:
    """Imports ExecuTorch's own modules, whether or not install() is in effect."""
    with _lock:
        ours = {name: sys.modules[name] for name in _displaced if name in sys.modules}
        try:
            uninstall()
            return [importlib.import_module(name) for name in names]
        finally:
            for name, module in ours.items():
                _displaced.setdefault(name, sys.modules.get(name))
                _place(name, module)
