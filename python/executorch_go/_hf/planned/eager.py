"""Runs in eager PyTorch what no plan can serve, within the memory limit."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._caller import stacklevel_of_user
from executorch_go._engine.plans.suspended import Ledger
from executorch_go._errors import Code, Error

aten = torch.ops.aten
# The backward pass begins with all that the forward pass has kept, and needs about this much in all.
_WITH_BACKWARD = 1.25


class Fallback:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._said: set[str] = set()

    def say(self, what: str, reason: str) -> None:
        if reason not in self._said:
            warnings.warn(
                f"executorch_go runs {what} in eager PyTorch, which is slower and needs more memory, because {reason}",
                stacklevel=stacklevel_of_user(),
            )
            # Only now, since a filter may have made it an error.
            self._said.add(reason)

    @contextlib.contextmanager
    def running(self, what: str, reason: str) -> Iterator[None]:
        self.say(what, reason)
        with self.within_the_limit(what, reason):
            yield

    @contextlib.contextmanager
    def within_the_limit(self, what: str, reason: str) -> Iterator[None]:
        limit = self._ledger.limit
        if limit is None:
            yield
            return
        # What eager needs is not known beforehand, so it gets all the room.
        self._ledger.make_room(limit)
        refusal = f"{what} must run in eager PyTorch, because {reason}. There it needs more than the memory_limit"
        with _Meter(limit / (_WITH_BACKWARD if torch.is_grad_enabled() else 1), f"{refusal} of {limit:,} bytes"):
            yield


class _Meter(_torch_private.TorchDispatchMode):
    """Counts the bytes of the results that are alive."""

    def __init__(self, most: float, refusal: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._most = most
        self._refusal = refusal
        self._alive = 0

    def __torch_dispatch__(
        self, operator: Any, _: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Scores and logits are the results that can be far larger than all before them.
        if operator in (aten.mm.default, aten.bmm.default):
            self._require_room(args[0].shape[:-1].numel() * args[1].shape[-1] * args[0].dtype.itemsize)
        results = operator(*args, **kwargs or {})
        if (
            not operator.is_view
            and not _torch_private.schema_of(operator).is_mutable
            and operator is not aten._unsafe_view.default
        ):
            for result in _torch_private.tree_leaves(results):
                if type(result) is Tensor:
                    self._count(result.untyped_storage())
        return results

    def _count(self, storage: torch.UntypedStorage) -> None:
        size = storage.nbytes()
        self._require_room(size)
        self._alive += size
        weakref.finalize(storage, self._release, size)

    def _release(self, size: int) -> None:
        self._alive -= size

    def _require_room(self, size: int) -> None:
        if self._alive + size > self._most:
            raise Error(self._refusal, Code.MEMORY_ALLOCATION_FAILED)
