"""Load, run and train ExecuTorch programs on PyTorch's kernels.

Start with `load`, which makes a `torch.nn.Module` of a program. Importing the package starts neither torch nor Go: each
name is imported when it is first used.

The docstrings use these terms:

- A *program* is a `.pte` file. It has one or more *methods*, such as `forward`.
- A *data file* is a `.ptd` or `.safetensors` file. It holds tensors, or untyped *blobs* of bytes, under *keys*.
- A *joint graph* is a method that computes both the forward and the backward pass. Its *user outputs* are the model's
  own, such as the loss, as opposed to the gradients and the parameters that follow them.
- An *export* is a folder that `export` made. Its *base* is the checkpoint that holds the frozen weights, and an
  *adapter* is a set of trained weights.
- A *delegate* is a part of a program that was compiled for a *backend*, such as XNNPACK. A program that has one runs on
  ExecuTorch's own runtime, which the extra `delegates` installs.

Among the types, `StrPath` is a `str` or an `os.PathLike`, and `BytesLike` is any object with the buffer protocol.
`DataPaths` is a path, a `PyDataLoader`, a list of them, or None. `Loaded` is a tensor or a `memoryview`.
Where a result's type has no entry of its own, the function that returns it describes it.

A `TypeError`, `ValueError`, `KeyError` or `IndexError` that a docstring lists is also an `executorch_go.Error`.
"""

import importlib
from typing import TYPE_CHECKING

# This watches for forks, which may come before any other name is used.
from executorch_go import _fork as _fork

if TYPE_CHECKING:
    from executorch_go._compat.bundled import BundledModule as BundledModule
    from executorch_go._compat.bundled import _load_bundled_program_from_buffer as _load_bundled_program_from_buffer
    from executorch_go._compat.bundled import (
        _load_for_executorch_from_bundled_program as _load_for_executorch_from_bundled_program,
    )
    from executorch_go._compat.meta import MethodMeta as MethodMeta
    from executorch_go._compat.meta import TensorInfo as TensorInfo
    from executorch_go._compat.meta import Verification as Verification
    from executorch_go._compat.module import ExecuTorchModule as ExecuTorchModule
    from executorch_go._compat.module import _load_for_executorch as _load_for_executorch
    from executorch_go._compat.module import _load_for_executorch_from_buffer as _load_for_executorch_from_buffer
    from executorch_go._compat.module import (
        _load_for_executorch_from_data_loader as _load_for_executorch_from_data_loader,
    )
    from executorch_go._compat.program import ExecuTorchMethod as ExecuTorchMethod
    from executorch_go._compat.program import ExecuTorchProgram as ExecuTorchProgram
    from executorch_go._compat.program import _load_program as _load_program
    from executorch_go._compat.program import _load_program_from_buffer as _load_program_from_buffer
    from executorch_go._compat.registry import _create_profile_block as _create_profile_block
    from executorch_go._compat.registry import _dump_profile_results as _dump_profile_results
    from executorch_go._compat.registry import _get_operator_names as _get_operator_names
    from executorch_go._compat.registry import _get_option as _get_option
    from executorch_go._compat.registry import _get_registered_backend_names as _get_registered_backend_names
    from executorch_go._compat.registry import _is_available as _is_available
    from executorch_go._compat.registry import _reset_profile_results as _reset_profile_results
    from executorch_go._compat.registry import _set_option as _set_option
    from executorch_go._compat.registry import _threadpool_get_thread_count as _threadpool_get_thread_count
    from executorch_go._compat.registry import _unsafe_reset_threadpool as _unsafe_reset_threadpool
    from executorch_go._compat.registry import _uses_aten as _uses_aten
    from executorch_go._compat.result import ExecuTorchResult as ExecuTorchResult
    from executorch_go._compat.training import ExecuTorchSGD as ExecuTorchSGD
    from executorch_go._compat.training import TrainingModule as TrainingModule
    from executorch_go._compat.training import _load_for_executorch_for_training as _load_for_executorch_for_training
    from executorch_go._compat.training import (
        _load_for_executorch_for_training_from_buffer as _load_for_executorch_for_training_from_buffer,
    )
    from executorch_go._compat.training import get_sgd_optimizer as get_sgd_optimizer
    from executorch_go._diff.command import diff as diff
    from executorch_go._diff.differences import Differences as Differences
    from executorch_go._errors import Error as Error
    from executorch_go._files.datamap import DataMap as DataMap
    from executorch_go._files.datamap import load_ptd as load_ptd
    from executorch_go._files.loaders import BufferDataLoader as BufferDataLoader
    from executorch_go._files.loaders import FileDataLoader as FileDataLoader
    from executorch_go._files.loaders import MmapDataLoader as MmapDataLoader
    from executorch_go._files.loaders import MmapMode as MmapMode
    from executorch_go._files.loaders import PyDataLoader as PyDataLoader
    from executorch_go._files.store import NamedDataStore as NamedDataStore
    from executorch_go._files.store import save_ptd as save_ptd
    from executorch_go._hf.causal_lm import CausalLM as CausalLM
    from executorch_go._hf.export.command import export as export
    from executorch_go._hf.planned.command import from_pretrained as from_pretrained
    from executorch_go._hf.ship.command import ship as ship
    from executorch_go._hf.ship.request import Shipped as Shipped
    from executorch_go._inspect import inspect as inspect
    from executorch_go._install import install as install
    from executorch_go._install import uninstall as uninstall
    from executorch_go._layout import TensorLayout as TensorLayout
    from executorch_go._load import load as load
    from executorch_go._model.model import Model as Model
    from executorch_go._quantize import Quantized as Quantized
    from executorch_go._quantize import quantize as quantize
    from executorch_go._report import Report as Report

__version__ = "0.1.0"

_EXPORTS = {
    "_compat.bundled": (
        "BundledModule",
        "_load_bundled_program_from_buffer",
        "_load_for_executorch_from_bundled_program",
    ),
    "_compat.meta": ("MethodMeta", "TensorInfo", "Verification"),
    "_compat.module": (
        "ExecuTorchModule",
        "_load_for_executorch",
        "_load_for_executorch_from_buffer",
        "_load_for_executorch_from_data_loader",
    ),
    "_compat.program": ("ExecuTorchMethod", "ExecuTorchProgram", "_load_program", "_load_program_from_buffer"),
    "_compat.registry": (
        "_create_profile_block",
        "_dump_profile_results",
        "_get_operator_names",
        "_get_option",
        "_get_registered_backend_names",
        "_is_available",
        "_reset_profile_results",
        "_set_option",
        "_threadpool_get_thread_count",
        "_unsafe_reset_threadpool",
        "_uses_aten",
    ),
    "_compat.result": ("ExecuTorchResult",),
    "_compat.training": (
        "ExecuTorchSGD",
        "TrainingModule",
        "_load_for_executorch_for_training",
        "_load_for_executorch_for_training_from_buffer",
        "get_sgd_optimizer",
    ),
    "_diff.command": ("diff",),
    "_diff.differences": ("Differences",),
    "_errors": ("Error",),
    "_hf.export.command": ("export",),
    "_files.datamap": ("DataMap", "load_ptd"),
    "_layout": ("TensorLayout",),
    "_files.loaders": ("BufferDataLoader", "FileDataLoader", "MmapDataLoader", "MmapMode", "PyDataLoader"),
    "_files.store": ("NamedDataStore", "save_ptd"),
    "_inspect": ("inspect",),
    "_install": ("install", "uninstall"),
    "_hf.planned.command": ("from_pretrained",),
    "_hf.causal_lm": ("CausalLM",),
    "_load": ("load",),
    "_model.model": ("Model",),
    "_quantize": ("Quantized", "quantize"),
    "_report": ("Report",),
    "_hf.ship.command": ("ship",),
    "_hf.ship.request": ("Shipped",),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name in ("runtime", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
        globals()[name] = getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "runtime", "testing"]
