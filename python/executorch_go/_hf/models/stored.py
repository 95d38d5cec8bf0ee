"""Weights that stay mapped as they are stored, packed, in parts or in another dtype, and pass for ordinary tensors.

Products and lookups read one as it is stored, and any other operator gets a copy of its values. Whatever needs the
weight's own memory, such as a write, a view or saving, expands it for good.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from executorch_go import _torch_private
from executorch_go._engine.operators.experts import Stack
from executorch_go._engine.steps.modes import outside_inference_mode
from executorch_go._files import tensors
from executorch_go._hf.models.encodings import Encoding, Joined, Packed, Unconverted
from executorch_go._recording.operators import expert_product
from executorch_go._torch_private import tree_leaves, tree_map_only

aten = torch.ops.aten


@dataclasses.dataclass
class Contents:
    """What a weight shares with its detached and transposed forms."""

    stored: Encoding
    device: torch.device
    # Once this is set, it is the weight.
    expanded: Tensor | None = None


class StoredWeight(Tensor):
    contents: Contents
    is_transposed: bool

    __torch_function__ = _torch_private.disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, contents: Contents, dtype: torch.dtype, is_transposed: bool = False) -> "StoredWeight":
        form = torch.empty(contents.stored.shape, device="meta")
        form = form.t() if is_transposed else form
        weight = _torch_private.make_wrapper_subclass(
            cls, form.shape, form.stride(), dtype=dtype, device=contents.device
        )
        weight.contents, weight.is_transposed = contents, is_transposed
        return weight

    @staticmethod
    def over(stored: Encoding, dtype: torch.dtype) -> "StoredWeight":
        return StoredWeight(Contents(stored, torch.device("cpu")), dtype)

    def values(self) -> Tensor:
        """A copy, unless it has been expanded."""
        values = self.contents.expanded
        if values is None:
            values = self.contents.stored.values().to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return values.t() if self.is_transposed else values

    def expand_for_good(self) -> Tensor:
        if self.contents.expanded is None:
            with outside_inference_mode():
                self.contents.expanded = StoredWeight(self.contents, self.dtype).values()
        return self.values()

    def _become(self, values: Tensor) -> None:
        """It stays the same object, for the modules that share it."""
        is_parameter = isinstance(self, nn.Parameter)
        torch.utils.swap_tensors(self, nn.Parameter(values, requires_grad=False) if is_parameter else values.detach())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, StoredWeight):
            # This fails while a graph of autograd's holds the weight.
            with contextlib.suppress(RuntimeError):
                return self._become(values)
            values = StoredWeight(Contents(Unconverted(values), values.device, expanded=values), values.dtype)
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.contents, self.is_transposed = values.contents, values.is_transposed

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            self._become(self.expand_for_good())
            self.requires_grad_()
        return self

    def untyped_storage(self) -> Any:
        return self.expand_for_good().untyped_storage()

    def data_ptr(self) -> int:
        return self.expand_for_good().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.expand_for_good().numpy(force=force)

    def tolist(self) -> Any:
        return self.values().tolist()

    def _like_this(self, twin: Tensor) -> Tensor:
        return nn.Parameter(twin, requires_grad=False) if isinstance(self, nn.Parameter) else twin

    def __deepcopy__(self, memo: object) -> Tensor:
        """What is stored never changes, so the copy shares it."""
        if self.contents.expanded is not None:
            return self._like_this(self.values().clone())
        return self._like_this(StoredWeight(dataclasses.replace(self.contents), self.dtype, self.is_transposed))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_this(self.values()).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        stored = self.contents.stored
        if self.contents.expanded is not None:
            return repr(self.values())
        encoding = f"int{stored.matrix.bits}" if isinstance(stored, Packed) else tensors.name_of(stored.dtype)
        return f"StoredWeight({encoding}, shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator.is_view and not args[0].is_inference():
            # PyTorch refuses a view that is an inference tensor unless its base is.
            with outside_inference_mode():
                return _dispatch(operator, args, kwargs or {})
        return _dispatch(operator, args, kwargs or {})


def _is_stored(value: object) -> bool:
    return isinstance(value, StoredWeight) and value.contents.expanded is None


def _dispatch(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first, last = args[0], args[-1]
    if operator is aten.detach.default:
        return StoredWeight(first.contents, first.dtype, first.is_transposed)
    if _is_stored(first):
        if operator is aten.t.default and first.dim() == 2:
            return StoredWeight(first.contents, first.dtype, not first.is_transposed)
        if operator is aten._to_copy.default:
            return _copied(
                first, kwargs.get("dtype") or first.dtype, torch.device(kwargs.get("device") or first.device)
            )
        if operator is aten.embedding.default and not first.is_transposed:
            return first.contents.stored.rows_at(args[1]).to(first.dtype)
    if _is_stored(last) and operator is aten.mm.default and not isinstance(first, StoredWeight):
        return last.contents.stored.times(first, transposed=last.is_transposed)
    if _is_stored(last) and operator is aten.addmm.default and not kwargs:
        return last.contents.stored.times(args[1], transposed=last.is_transposed).add_(first)
    if operator is expert_product and _is_stored(args[2]):
        x, choices, weights, transposed, sums = args
        blocks_of = functools.partial(weights.contents.stored.blocks_of, transposed=transposed)
        return Stack(weights.shape, transposed, blocks_of).multiply(x, choices, sums=sums)
    # In inference mode, operators such as linear come whole.
    decomposed = operator.decompose(*args, **kwargs)
    if decomposed is not NotImplemented:
        return decomposed

    # Nothing can be written through an expansion, which matmul makes of a weight.
    is_viewed = operator.is_view and operator is not aten.expand.default
    if is_viewed or _torch_private.schema_of(operator).is_mutable:
        for each in tree_leaves((first, kwargs.get("out"))):
            if isinstance(each, StoredWeight):
                each.expand_for_good()
    args, kwargs = tree_map_only(StoredWeight, StoredWeight.values, (args, kwargs))
    return operator(*args, **kwargs)


def _copied(weight: StoredWeight, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The copy stays as it is stored, unless that would undo a rounding."""
    stored = weight.contents.stored
    is_rounded = torch.promote_types(stored.dtype, weight.dtype) != weight.dtype
    # Another device computes with transformers' own code, which needs the weight whole.
    if (is_rounded and dtype != weight.dtype) or (isinstance(stored, Joined) and device != weight.device):
        return weight.values().to(device, dtype)
    if isinstance(stored, Packed):
        stored = dataclasses.replace(stored, matrix=stored.matrix.mapped(lambda part: part.to(device)))
    elif isinstance(stored, Unconverted):
        stored = Unconverted(stored.tensor.to(device))
    return StoredWeight(Contents(stored, device), dtype, weight.is_transposed)


def parts_of(tensor: Tensor) -> tuple[Tensor, ...]:
    """It is empty unless the tensor is stored in parts."""
    stored = tensor.contents.stored if isinstance(tensor, StoredWeight) and _is_stored(tensor) else None
    return stored.parts if isinstance(stored, Joined) else ()


def by_parts(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Lists a tensor's parts in its place."""
    listed: dict[str, Tensor] = {}
    for name, tensor in named.items():
        listed |= {f"{name}.{number}": part for number, part in enumerate(parts_of(tensor))} or {name: tensor}
    return listed


def as_stored(tensor: Tensor) -> Tensor | Packed:
    """What a plan reads in the place of any tensor that has no parts."""
    if not isinstance(tensor, StoredWeight):
        return tensor
    stored = tensor.contents.stored
    if tensor.contents.expanded is not None:
        return tensor.values()
    assert not isinstance(stored, Joined)
    return stored if isinstance(stored, Packed) else stored.tensor
