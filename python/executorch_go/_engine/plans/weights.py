"""The one owner of a loaded program's tensors."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._engine.memory.arena import Pool
from executorch_go._engine.plans.bound_plan import BoundPlan
from executorch_go._engine.plans.cuda_graph import Replayer
from executorch_go._engine.plans.suspended import Ledger
from executorch_go._engine.steps import loop
from executorch_go._engine.steps.modes import NoAutocast, NoAutograd, outside_inference_mode
from executorch_go._errors import Code, Error
from executorch_go._files import pages, tensors
from executorch_go._files.datamap import Entry
from executorch_go._files.source import Range, Sources
from executorch_go._layout import TensorLayout
from executorch_go._native.messages import Constant, Member, Variable
from executorch_go._text import shaped

# Parameters and buffers, by the keys that Go gives them.
Variables: TypeAlias = dict[str, Tensor]


def initial_value(declared: Variable | Member, sources: Sources, device: torch.device | str = "cpu") -> Tensor:
    """A private copy of what the files hold, or zeros."""
    with outside_inference_mode():
        tensor = tensors.allocate(declared.layout)
        if declared.start is None:
            tensors.bytes_under(tensor).fill(0)
        else:
            start = sources.range(declared.start)
            start.source.load_into(start.offset, tensors.bytes_under(tensor))
        return tensor.to(device)


@dataclasses.dataclass(frozen=True)
class Table:
    """A plan's slots with the constants filled in and the setup run. Each call works on a copy."""

    slots: list[Any]
    # A CUDA graph holds the addresses of the constants, so it lasts as long as they do.
    replayer: Replayer | None


class Weights:
    """Each change drops the tables that it outdates, so nothing else needs to be told."""

    def __init__(
        self, device: torch.device, *, cuda_graphs: bool = False, ledger: Ledger | None = None, int8: bool = False
    ) -> None:
        # Whether products with the frozen ones are computed in that.
        self.int8 = int8
        self._device = device
        self.ledger = ledger or Ledger(None)
        self.pool = Pool.shared()
        self._cuda_graphs = cuda_graphs
        self._variables: Variables = {}
        # A Model keeps its tensors in its modules, and lends them for each call.
        self._lent: Mapping[str, Tensor] | None = None
        self._adapter: Mapping[str, Tensor] = {}
        self._constants: dict[tuple[Range, TensorLayout], Tensor] = {}
        self._tables: dict[BoundPlan, Table] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lent": None, "_constants": {}, "_tables": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weights":
        """Constants never change, so the copy shares them. That also lets a forked child make one."""
        twin = copy.copy(self)
        twin._variables = copy.deepcopy(self._variables, memo)
        twin._constants = dict(self._constants)
        twin._tables = {plan: twin._new_table(plan, table.slots) for plan, table in self._tables.items()}
        return twin

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def adapter(self) -> Mapping[str, Tensor]:
        """The tensors that stand in for the constants of their names."""
        return self._adapter

    def lend(self, variables: Mapping[str, Tensor]) -> None:
        self._lent = variables

    def set_adapter(self, adapter: Mapping[str, Tensor], targets: list[Tensor], sources: list[Tensor]) -> None:
        """Replaces constants, and copies into variables. Ctrl-C leaves all of that done, or none."""
        if adapter is not self._adapter and (adapter or self._adapter):
            self._tables = {}
        self._adapter = adapter
        if targets:
            _torch_private.copy_each(targets, sources)

    def move(self, device: torch.device) -> None:
        """Moves the constants. Whoever lends the variables moves those."""
        if device != self._device:
            adapter = {name: tensor.to(device) for name, tensor in self._adapter.items()}
            self._tables = {}
            self._constants = {}
            self._adapter = adapter
            self._device = device

    def release(self) -> None:
        """Keeps only an adapter, which may still be saved."""
        self._tables = {}
        self._constants = {}
        self._variables = {}
        self._lent = None
        # The shared pool is unmapped once no model refers to it.
        self.pool = Pool()

    def variables(self, plan: BoundPlan, own: Variables | None) -> list[Tensor]:
        """A plan's variables, which are made at first use. `own` holds those that methods do not share."""
        if self._lent is not None:
            return [self._lent[variable.key] for variable in plan.variables]
        found = []
        for variable in plan.variables:
            holder = self._variables if own is None or variable.shared else own
            if variable.key not in holder:
                holder[variable.key] = initial_value(variable, plan.sources, self._device)
            found.append(holder[variable.key])
        return found

    def table(self, plan: BoundPlan, own: Variables | None) -> Table:
        if plan not in self._tables:
            for variable, tensor in zip(plan.variables, self.variables(plan, own), strict=True):
                _require_fit(tensor, variable)
            slots = list(plan.literals)
            with outside_inference_mode():
                for constant in plan.constants:
                    slots[constant.slot] = self._constant(constant, plan.sources)
                with NoAutocast(), NoAutograd():
                    loop.run(plan.setup, slots, plan.where)
            plan.budget.prepare(self.ledger.limit)
            self._tables[plan] = self._new_table(plan, slots)
        return self._tables[plan]

    def _new_table(self, plan: BoundPlan, slots: list[Any]) -> Table:
        replays = self._cuda_graphs and self._device.type == "cuda" and plan.is_replayable
        return Table(slots, Replayer(self._device, plan.where) if replays else None)

    def _constant(self, constant: Constant, sources: Sources) -> Tensor:
        """A view of the read-only mapping, or a copy made straight from it on a GPU."""
        layout = constant.layout
        if constant.start is None:
            return tensors.allocate(layout, self._device)
        if constant.name in self._adapter:
            _require_fit(self._adapter[constant.name], constant)
            return self._adapter[constant.name].reshape(layout.sizes)
        stored = sources.range(constant.start)
        if (stored, layout) not in self._constants:
            alignment = Entry(layout, stored).weight_alignment()
            data = stored.source.load(stored.offset, stored.size, private=False, alignment=alignment)
            mapped = tensors.over(data, layout)
            pages.note(mapped, data)
            self._constants[stored, layout] = mapped.to(self._device)
        return self._constants[stored, layout]


def _require_fit(tensor: Tensor, declared: Constant) -> None:
    """A method may mention a shared tensor only through a view of it, so the shapes need not be equal."""
    layout = declared.layout
    if tensor.dtype is not tensors.dtype_named(layout.dtype) or tensor.numel() != torch.Size(layout.sizes).numel():
        name = declared.name or "a shared buffer"
        other = shaped(tensor.dtype, tensor.shape)
        raise Error(f"{name!r} is {layout} in one method and {other} in another", Code.INVALID_PROGRAM)
