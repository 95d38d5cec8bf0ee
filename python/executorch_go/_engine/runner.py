"""One method, lowered and bound."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go._engine import binding, loop, observers, operators
from executorch_go._engine.cuda_graph import Replayer
from executorch_go._engine.weights import Weights
from executorch_go._errors import Error
from executorch_go._files.program import Method, Program


@contextlib.contextmanager
def _plain_kernels() -> Iterator[None]:
    """No gradients, no autocast and no view tracking. Unlike inference mode, this leaves results ordinary tensors."""
    with torch.no_grad(), torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def where_is(program: Program, method: Method) -> str:
    return f"method {method.name!r} of {program.name!r}"


class Runner:
    def __init__(
        self, program: Program, method: Method, weights: Weights, *, user_outputs_only: bool = False, instance: int = 0
    ) -> None:
        """Runners of one method share its state if they have the same `instance`."""
        self._where, self._device = where_is(program, method), weights.device
        kernels = {name: kernel for name in method.operators if (kernel := operators.find(name))}
        plan = program.lower(
            method,
            user_outputs_only=user_outputs_only,
            writes={name: kernel.writes for name, kernel in kernels.items()},
            with_layouts={name: True for name, kernel in kernels.items() if kernel.outs},
            live=dict.fromkeys(weights.live, True),
        )
        slots = plan["slots"]
        self._table: list[Any] = [
            weights.fill(program, (method.name, instance), s) if "kind" in s else None for s in slots
        ]
        self._names = [slot.get("name", "") for slot in slots]
        self.state: list[tuple[dict[str, Any], Tensor]] = [
            (slot, self._table[number]) for number, slot in enumerate(slots) if slot.get("kind") == "state"
        ]
        self._inputs = [(p, item["slot"]) for p, item in enumerate(plan["inputs"]) if item["slot"] >= 0]
        self._written = [position for position, item in enumerate(plan["inputs"]) if item.get("written")]
        self._outputs = [item["slot"] for item in plan["outputs"]]
        self._live = [position for position, item in enumerate(plan["outputs"]) if item.get("live")]

        literals = {number for number, slot in enumerate(slots) if slot.get("kind") == "literal"}
        literals -= {
            slot for step in plan["steps"] if step["kind"] in ("scalar", "move") for slot in step.get("results", ())
        }
        binder = binding.Binder(self._table, literals, kernels, self._device)
        try:
            self._setup, self._blocks = binder.blocks(plan["setup"]), binder.blocks(plan["steps"])
        except Error as failure:
            raise Error(f"{self._where} cannot run: {failure}", failure.code) from None
        with _plain_kernels():
            loop.run(self._setup, self._table, self._where)

        replayable = self._device.type == "cuda" and plan["static"] and plan["steps"] and not self._written
        self._replayer = Replayer(self._device) if replayable else None
        self._watched = [*(tensor for _, tensor in self.state), *weights.live.values()]

    def run(self, inputs: Sequence[Any], live_from: int | None, recorder: observers.Recorder | None) -> list[Any]:
        """Takes checked inputs. Outputs that are state are copies, except from position `live_from` on."""
        for position in self._written:
            if inputs[position].device != self._device:
                raise Error(f"{self._where} writes to input {position}, so it must be on {self._device}")
        borrowed = False
        with _plain_kernels():
            inputs = [x.to(self._device) if isinstance(x, Tensor) else x for x in inputs]
            if recorder or observers.profiling() or observers.seeking_nan():
                outputs = self._run_watched(inputs, recorder)
            elif self._replayer:
                outputs, borrowed = self._replayer(self._execute, inputs, self._watched)
            else:
                outputs = self._execute(inputs)
            for position in self._written:
                torch.autograd.graph.increment_version(inputs[position])
            if borrowed:
                live = set(self._live)
                outputs = [x.clone() if isinstance(x, Tensor) and p not in live else x for p, x in enumerate(outputs)]
            for position in self._live:
                if live_from is None or position < live_from:
                    outputs[position] = outputs[position].clone()
        return outputs

    def _execute(self, inputs: Sequence[Any], blocks: list[binding.Block] | None = None) -> list[Any]:
        slots = self._table.copy()
        for position, slot in self._inputs:
            slots[slot] = inputs[position]
        loop.run(self._blocks if blocks is None else blocks, slots, self._where)
        return [list(slots[slot]) if type(slots[slot]) is list else slots[slot] for slot in self._outputs]

    def _run_watched(self, inputs: Sequence[Any], recorder: observers.Recorder | None) -> list[Any]:
        if observers.seeking_nan():
            loop.run(observers.watched(self._setup, self._names, None), self._table.copy(), self._where)
        blocks = observers.watched(self._blocks, self._names, recorder)
        with torch.profiler.record_function(f"executorch_go: {self._where}"):
            return self._execute(inputs, blocks)
