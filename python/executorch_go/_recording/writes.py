"""Says what a tensor becomes when one of its views is written to."""

from typing import Any

import torch

from executorch_go._recording.traced import Traced, UnrecordableError, View

aten = torch.ops.aten

_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
_OWN_INVERSES = {aten.t.default, aten.transpose.int, aten.alias.default, aten.detach.default}
_RESHAPES = {aten.view.default, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}


def inverse(view: View, written: Traced) -> tuple[Any, tuple[Any, ...]]:
    """The operator and the arguments that give the parent's new value, from the view's."""
    parent, operator = view.parent, view.operator
    if operator in _SCATTERS:
        return _SCATTERS[operator], (parent, written, *view.args)
    if operator in _OWN_INVERSES:
        return operator, (written, *view.args)
    if operator is aten.permute.default:
        order = [dim % parent.dim() for dim in view.args[0]]
        return operator, (written, [order.index(dim) for dim in range(len(order))])
    if operator in _RESHAPES or (operator is aten.expand.default and written.numel() == parent.numel()):
        return aten.reshape.default, (written, parent.form.sizes)
    raise UnrecordableError(f"writes to a result of {operator}, which an exported graph has no form for")
