"""Runs a program that has delegates, whole, on ExecuTorch's runtime."""

import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from executorch_go._engine.runner import where_is
from executorch_go._errors import Code, Error
from executorch_go._files import memory, store, tensors
from executorch_go._files.layout import TensorLayout, memory_order
from executorch_go._files.program import Method, Program


def lacks(runtime: ModuleType, method: Method) -> tuple[list[str], list[str]]:
    """The operators and backends of a method that the runtime does not have."""
    operators = sorted(set(method.operators) - set(runtime._get_operator_names()))
    return operators, [name for name in method.backends if "\0" in name or not runtime._is_available(name)]


def _one_data_file(program: Program) -> bytes:
    """The runtime takes a single file, in the current layout."""
    with tempfile.TemporaryDirectory() as folder:
        store.save_ptd(program.entries(), path := Path(folder, "merged.ptd"))
        return path.read_bytes()


class Delegated:
    """The runtime gets copies of the files, so that a rewrite of one cannot crash it."""

    def __init__(self, runtime: ModuleType, program: Program, by_method: bool) -> None:
        """`by_method` asks for the loader that has attributes."""
        self._program = program
        self._buffers = [program.range.read(), *([_one_data_file(program)] if program.data else [])]
        self._methods: dict[str, Any] | None = {} if by_method and not program.data else None
        load = runtime._load_for_executorch_from_buffer if self._methods is None else runtime._load_program_from_buffer
        self._loaded = self._attempt(f"loading {program.name!r}", lambda: load(*self._buffers))

    def _attempt(self, action: str, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except RuntimeError as failure:
            number = re.search(r"0x:?([0-9a-fA-F]+)\W*$", str(failure))
            advice = "" if self._program.data else " If its backend keeps weights in a .ptd file, pass that too."
            code = int(number.group(1), 16) if number else Code.INTERNAL
            raise Error(f"{action} failed in ExecuTorch's runtime: {failure}.{advice}", code) from failure

    def _method(self, name: str) -> Any:
        if self._methods is None:
            raise Error("ExecuTorch gives no attributes of a delegated program with data files", Code.NOT_SUPPORTED)
        if name not in self._methods:
            self._methods[name] = self._loaded.load_method(name)
        return self._methods[name]

    def run(self, method: Method, inputs: Sequence[Any], live_from: int | None) -> list[Any]:
        # The runtime copies raw bytes, so each tensor must be in the declared order.
        exact = [
            tensors.dense(given.detach().cpu().as_subclass(Tensor), declared.layout.dim_order)
            if declared.layout
            else given
            for declared, given in zip(method.inputs, inputs, strict=True)
        ]
        first_live = len(method.outputs) - len(method.parameters)
        clone = live_from is None or not method.parameters

        def call() -> Any:
            if self._methods is None:
                return self._loaded.run_method(method.name, exact, clone)
            return self._method(method.name).call(exact, clone)

        outputs: list[Any] = self._attempt(where_is(self._program, method), call)
        for position in method.mutable_inputs:
            if exact[position].data_ptr() != inputs[position].data_ptr():
                inputs[position].detach().copy_(exact[position])
            torch.autograd.graph.increment_version(inputs[position])
        if clone:
            return outputs
        return [
            (self._keeping_alive(x) if position >= first_live else x.clone()) if isinstance(x, Tensor) else x
            for position, x in enumerate(outputs)
        ]

    def attribute(self, method: Method, name: str) -> Tensor:
        return self._keeping_alive(
            self._attempt(f"reading {name!r}", lambda: self._method(method.name).get_attribute(name))
        )

    def _keeping_alive(self, tensor: Tensor) -> Tensor:
        """The runtime's own tensors dangle once it is gone."""
        sizes = tuple(tensor.shape)
        layout = TensorLayout(str(tensor.dtype).removeprefix("torch."), sizes, memory_order(sizes, tensor.stride()))
        return tensors.over(memory.at_address(tensor.data_ptr(), tensor.nbytes, self), layout)
