"""Reaches ExecuTorch's own runtime, even while install() stands in for it."""

import functools
import warnings
from types import ModuleType

from executorch_go import _install
from executorch_go._errors import Code, Error

INSTALL_ADVICE = "install it with: pip install 'executorch_go[delegates]'"


@functools.cache
def _imported() -> ModuleType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runtime, _ = _install.import_real(
            "executorch.extension.pybindings.portable_lib", "executorch.kernels.quantized"
        )
    return runtime


def find() -> ModuleType | None:
    """None if the package is absent. One that is there but cannot be imported is an error."""
    try:
        return _imported()
    except ModuleNotFoundError as failure:
        if (failure.name or "").partition(".")[0] == "executorch":
            return None
        cause: Exception = failure
    except (ImportError, OSError) as failure:
        cause = failure
    raise Error(
        f"ExecuTorch's runtime cannot be imported: {cause}. It works only with the torch release that it was built for",
        Code.NOT_SUPPORTED,
    ) from cause


def in_use() -> ModuleType | None:
    """The runtime, if something has needed it already."""
    return _imported() if _imported.cache_info().currsize else None
