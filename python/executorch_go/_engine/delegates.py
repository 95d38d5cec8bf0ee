"""Runs a program that has delegates, whole, on ExecuTorch's runtime."""

import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from executorch_go._engine.observers import Recorder
from executorch_go._engine.runner import State
from executorch_go._errors import Code, Error
from executorch_go._files import memory, store, tensors
from executorch_go._files.program import Program
from executorch_go._native.messages import Method


def _one_data_file(program: Program) -> bytes:
    """The runtime takes a single file, in the current layout."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "merged.ptd")
        store.save_ptd(program.entries(), path)
        return path.read_bytes()


class DelegatedProgram:
    """The runtime gets copies of the files, so that a rewrite of one cannot crash it."""

    def __init__(self, runtime: ModuleType, program: Program, by_method: bool) -> None:
        """`by_method` asks for the loader that has attributes, which takes no data files."""
        self._program = program
        self._buffers = [program.range.read(), *([_one_data_file(program)] if program.data else [])]
        self._by_method = by_method and not program.data
        self._methods: dict[str, Any] = {}
        load = runtime._load_program_from_buffer if self._by_method else runtime._load_for_executorch_from_buffer
        self._loaded = self._attempt(f"loading {program.name!r}", lambda: load(*self._buffers))

    def call(self, method: Method, inputs: Sequence[Any], clone_outputs: bool) -> list[Any]:
        def work() -> Any:
            if self._by_method:
                return self._method(method.name).call(inputs, clone_outputs)
            return self._loaded.run_method(method.name, inputs, clone_outputs)

        return list(self._attempt(self._program.where(method), work))

    def attribute(self, method: Method, name: str) -> Tensor:
        if not self._by_method:
            raise Error("ExecuTorch gives no attributes of a delegated program with data files", Code.NOT_SUPPORTED)
        return self.keeping_alive(
            self._attempt(f"reading {name!r}", lambda: self._method(method.name).get_attribute(name))
        )

    def keeping_alive(self, tensor: Tensor) -> Tensor:
        """The runtime's own tensors dangle once it is gone."""
        return tensors.over(memory.at_address(tensor.data_ptr(), tensor.nbytes, self), tensors.layout_of(tensor))

    def _method(self, name: str) -> Any:
        if name not in self._methods:
            self._methods[name] = self._loaded.load_method(name)
        return self._methods[name]

    def _attempt(self, action: str, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except RuntimeError as failure:
            number = re.search(r"0x:?([0-9a-fA-F]+)\W*$", str(failure))
            code = int(number.group(1), 16) if number else Code.INTERNAL
            advice = "" if self._program.data else " If its backend keeps weights in a .ptd file, pass that too."
            raise Error(f"{action} failed in ExecuTorch's runtime: {failure}.{advice}", code) from failure


class DelegatedRunner:
    state = State()
    may_have_buffers = True

    def __init__(self, program: DelegatedProgram, method: Method) -> None:
        self._program = program
        self._method = method
        self.written_inputs = method.mutable_inputs

    def suits(self, inputs: Sequence[Any]) -> bool:
        return True

    def attribute(self, name: str) -> Tensor:
        return self._program.attribute(self._method, name)

    def parameters(self) -> dict[str, Tensor]:
        raise Error("a delegated program gives its parameters only after forward_backward", Code.INVALID_STATE)

    def run(self, inputs: Sequence[Any], uncopied_from: int | None, recorder: Recorder | None) -> list[Any]:
        # The runtime copies raw bytes, so each tensor must be in the declared order.
        exact = [
            tensors.dense(given.detach().cpu().as_subclass(Tensor), declared.layout.dim_order)
            if declared.layout
            else given
            for declared, given in zip(self._method.inputs, inputs, strict=True)
        ]
        copies_all = uncopied_from is None or not self._method.parameters
        outputs = self._program.call(self._method, exact, clone_outputs=copies_all)
        for position in self.written_inputs:
            if exact[position].data_ptr() != inputs[position].data_ptr():
                inputs[position].detach().copy_(exact[position])
            torch.autograd.graph.increment_version(inputs[position])
        for position, output in enumerate(outputs):
            if isinstance(output, Tensor) and not copies_all:
                is_parameter = position >= self._method.first_parameter
                outputs[position] = self._program.keeping_alive(output) if is_parameter else output.clone()
        return outputs
