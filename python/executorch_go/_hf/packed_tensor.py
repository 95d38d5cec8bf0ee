"""A packed weight as a tensor, for the model of `as_peft`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from executorch_go import _planning, _torch_private
from executorch_go._engine.kernels import native, packed, products
from executorch_go._engine.steps.modes import outside_inference_mode
from executorch_go._errors import Code, Error
from executorch_go._files import tensors
from executorch_go._files.datamap import Entry
from executorch_go._files.source import PackedSource
from executorch_go._native import go
from executorch_go._native.messages import PackedSettings, ProductChoice, ProductSettings
from executorch_go._torch_private import tree_map_only

aten = torch.ops.aten
_PANEL_ELEMENTS = 2**21
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


@functools.cache
def _product(settings: PackedSettings, dtype: torch.dtype, *, in_go: bool) -> products.Product:
    choice = go.choose_packed_product(tensors.name_of(dtype)) if in_go else ProductChoice(0, few="aten", many="aten")
    return products.Product(ProductSettings(choice, has_bias=False, packed=settings), native.Shared(), handed_out=True)


def _unchangeable() -> Error:
    return Error(
        "a packed weight cannot be changed. To merge an adapter, expand the base with `executorch-go convert`",
        Code.NOT_SUPPORTED,
    )


class _ExpandedView(Tensor):
    """A view of an expanded copy. It refuses a write, which would not reach the weight."""

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        writes_first = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        if (writes_first and args and isinstance(args[0], cls)) or isinstance(kwargs.get("out"), cls):
            raise _unchangeable()
        with _torch_private.NoTorchFunction():
            result = function(*args, **kwargs)
            if not (args and isinstance(args[0], cls)):
                return result
            memory = args[0].untyped_storage().data_ptr()
            return tree_map_only(
                Tensor, lambda t: t.as_subclass(cls if t.untyped_storage().data_ptr() == memory else Tensor), result
            )


class PackedTensor(Tensor):
    """Products and lookups read it as it is stored. Any other operator gets an expanded copy."""

    matrix: packed.Matrix
    is_transposed: bool

    def __new__(cls, matrix: packed.Matrix, dtype: torch.dtype, is_transposed: bool = False) -> "PackedTensor":
        order = -1 if is_transposed else 1
        shape, strides = (len(matrix.levels), matrix.columns)[::order], (matrix.columns, 1)[::order]
        tensor = _torch_private.make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=matrix.levels.device)
        tensor.matrix, tensor.is_transposed = matrix, is_transposed
        return tensor

    @staticmethod
    def over(entry: Entry, dtype: torch.dtype) -> "PackedTensor":
        source = entry.range.source
        assert isinstance(source, PackedSource) and entry.layout is not None
        described = source.described
        levels, scales = (
            tensors.over(source.blob_source.load(part.range.offset, part.range.size, private=True), part.layout)
            for part in (described.levels, described.scales)
        )
        matrix = packed.Matrix(levels, scales, None, described.bits, described.group, columns=entry.layout.sizes[1])
        return PackedTensor(matrix, dtype)

    # With these two, Module.to puts a moved tensor in this one's place, where it would change only its device.
    def __tensor_flatten__(self) -> tuple[list[str], object]:
        return [], (self.matrix, self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(_: object, arguments: Any, *sizes_and_strides: object) -> "PackedTensor":
        return PackedTensor(*arguments)

    def __setitem__(self, *_: object) -> None:
        raise _unchangeable()

    def __deepcopy__(self, memo: object) -> Tensor:
        """The levels never change, so the copy shares them."""
        twin = PackedTensor(self.matrix, self.dtype, self.is_transposed)
        return nn.Parameter(twin, requires_grad=False) if isinstance(self, nn.Parameter) else twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor(int{self.matrix.bits}, shape={list(self.shape)}, dtype={self.dtype})"

    def _expanded(self) -> Tensor:
        values = self.matrix.expanded().to(self.dtype)
        return values.t() if self.is_transposed else values

    def _times(self, x: Tensor) -> Tensor:
        matrix = self.matrix
        settings = PackedSettings(
            bits=matrix.bits,
            group=matrix.group,
            rows=len(matrix.levels),
            columns=matrix.columns,
            transposed=self.is_transposed,
            panel_elements=_PANEL_ELEMENTS,
        )
        in_go = _planning.allows_kernels() and x.is_cpu and native.is_usable()
        return _product(settings, x.dtype, in_go=in_go).times_packed(x, matrix)

    __torch_function__ = _torch_private.disabled_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator.is_view and not args[0].is_inference():
            # PyTorch refuses a view that is an inference tensor unless its base is.
            with outside_inference_mode():
                return cls._dispatch(operator, args, kwargs or {})
        return cls._dispatch(operator, args, kwargs or {})

    @classmethod
    def _dispatch(cls, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first, last = args[0], args[-1]
        if operator is aten.detach.default:
            return cls(first.matrix, first.dtype, first.is_transposed)
        if operator is aten.t.default:
            return cls(first.matrix, first.dtype, not first.is_transposed)
        if operator is aten._to_copy.default:
            moved = first.matrix.mapped(lambda part: part.to(kwargs.get("device", first.device)))
            return cls(moved, kwargs.get("dtype", first.dtype), first.is_transposed)
        if operator is aten.embedding.default and not first.is_transposed:
            return first.matrix.rows_at(args[1]).to(first.dtype)
        if operator is aten.mm.default and not isinstance(first, cls):
            return last._times(first)
        if operator is aten.addmm.default and isinstance(last, cls) and not kwargs:
            return last._times(args[1]).add_(first)
        if _torch_private.schema_of(operator).is_mutable and isinstance(first, cls):
            raise _unchangeable()
        # In inference mode, operators such as linear come whole.
        decomposed = operator.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        args, kwargs = tree_map_only(cls, cls._expanded, (args, kwargs))
        result = operator(*args, **kwargs)
        return (
            tree_map_only(Tensor, lambda view: view.as_subclass(_ExpandedView), result) if operator.is_view else result
        )
