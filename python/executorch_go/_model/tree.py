"""Keeps tensors in a tree of modules, under the dotted names that a file gives them."""

from torch import Tensor, nn

from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._files.layout import TensorLayout
from executorch_go._text import shaped


def attach(root: nn.Module, name: str, tensor: Tensor) -> None:
    """It bypasses nn.Module's checks, since any name may occur in a file."""
    *path, leaf = name.split(".")
    for part in path:
        root = root._modules.get(part) or root._modules.setdefault(part, nn.Module())  # type: ignore[assignment]
    if isinstance(tensor, nn.Parameter):
        root._parameters[leaf] = tensor
    else:
        root._buffers[leaf] = tensor


def attached(root: nn.Module, name: str, layout: TensorLayout) -> Tensor:
    """Whatever torch or the user has since put under a name, if the program can compute with it."""
    *path, leaf = name.split(".")
    holder: nn.Module | None = root
    for part in path:
        holder = None if holder is None else holder._modules.get(part)
    tensor = None if holder is None else holder._parameters.get(leaf, holder._buffers.get(leaf))
    if tensor is None:
        raise Error(f"the program needs {name!r}, {_why_absent(holder, leaf)}", Code.INVALID_STATE)
    if tensor.dtype is not tensors.dtype_named(layout.dtype) or tensor.shape != layout.sizes:
        raise Error(
            f"{name!r} was replaced by {shaped(tensor.dtype, tensor.shape)}, but its dtype and shape were fixed at "
            f"{layout} when the program was exported"
        )
    return tensor


def _why_absent(holder: nn.Module | None, leaf: str) -> str:
    if holder is not None and f"{leaf}_orig" in holder._parameters:
        return "which pruning or a weight hook has replaced; undo that, as torch.nn.utils.prune.remove does"
    if holder is not None and f"{leaf}_v" in holder._parameters:
        return "which weight_norm has replaced; call remove_weight_norm"
    if holder is not None and "parametrizations" in holder._modules:
        return "which a parametrization has replaced; call remove_parametrizations"
    return "which was removed from the model"
