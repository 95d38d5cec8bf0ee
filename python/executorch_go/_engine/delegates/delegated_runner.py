"""Runs a program that has delegates, whole, on ExecuTorch's runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from executorch_go._engine.delegates import executorch_runtime, runtime_files
from executorch_go._engine.delegates.executorch_runtime import attempt
from executorch_go._engine.inputs import foreign, llm_inputs
from executorch_go._engine.steps.observers import Recorder
from executorch_go._engine.steps.runner import State
from executorch_go._errors import BadTypeError, Code, Error
from executorch_go._files import memory, tensors
from executorch_go._files.program import Program, attribute_named
from executorch_go._native.messages import Method

# Options by name, for each backend.
BackendOptions: TypeAlias = Mapping[str, Mapping[str, bool | int | str]]
NO_OPTIONS: BackendOptions = {}


def checked_options(given: object) -> BackendOptions:
    """Returns a copy, since the runtime gets them only when a method is loaded."""
    if not isinstance(given, Mapping) or not all(isinstance(options, Mapping) for options in given.values()):
        raise BadTypeError(f"backend_options must have a dict of options for each backend's name, not {given!r}")
    return {backend: dict(options) for backend, options in given.items()}


# Any other backend may keep state that the program does not show.
_STATELESS_BACKENDS = frozenset({"XnnpackBackend"})


class DelegatedProgram:
    """The runtime's own module for a program, with all its state."""

    def __init__(
        self,
        runtime: ModuleType,
        program: Program,
        adapter: Mapping[str, Tensor],
        *,
        by_method: bool,
        options: BackendOptions,
    ) -> None:
        """`by_method` asks for the loader that has attributes and options. Before 1.6, that takes no data files."""
        self.program = program
        self._adapter = adapter
        # Whether a call has left anything behind that a new module would lack.
        self.has_state = False
        self._by_method = by_method and (not program.data or executorch_runtime.is_newer(runtime))
        self._methods: dict[str, Any] = {}
        keywords = {"backend_options": options} if options else {}
        if options:
            executorch_runtime.require_newer(f"backend_options for {program.name!r}")
        with runtime_files.paths_of(program, adapter, self) as paths:
            self._loaded = attempt(f"loading {program.name!r}", lambda: self._load(runtime, paths, keywords))
        program.sources.check_unchanged()

    def _load(self, runtime: ModuleType, paths: list[str], keywords: dict[str, Any]) -> Any:
        if self._by_method and len(paths) > 1:
            keywords = keywords | {"data_path": paths[1]}
        if not any(method.trains for method in self.program.methods.values()):
            if self._by_method:
                return runtime._load_program(paths[0], **keywords)
            return runtime._load_for_executorch(*paths)
        # Parameters may lie in the files, which the runtime maps read-only.
        self._buffers = [Path(path).read_bytes() for path in paths]
        if self._by_method:
            return runtime._load_program_from_buffer(self._buffers[0], **keywords)
        return runtime._load_for_executorch_from_buffer(*self._buffers)

    def computes_with(self, adapter: Mapping[str, Tensor]) -> bool:
        return adapter is self._adapter or not (adapter or self._adapter)

    def call(self, method: Method, inputs: Sequence[Any], clone_outputs: bool) -> list[Any]:
        def work() -> Any:
            if self._by_method:
                return self._method(method.name).call(inputs, clone_outputs)
            return self._loaded.run_method(method.name, inputs, clone_outputs)

        where = self.program.where(method)
        llm_inputs.require_safe_for_runtime(self.program, method, inputs)
        self.has_state |= method.keeps_state or method.trains or not _STATELESS_BACKENDS.issuperset(method.backends)
        outputs = attempt(where, work)
        # On request, ExecuTorch 1.6 gives results of its own kind.
        return [foreign.adopted(output, where) for output in outputs]

    def attribute(self, method: Method, name: str) -> Tensor:
        if not self._by_method:
            raise Error(
                "before 1.6, ExecuTorch gives no attributes of a delegated program with data files", Code.NOT_SUPPORTED
            )
        self.has_state = True
        found = attempt(f"reading {name!r}", lambda: self._method(method.name).get_attribute(name))
        return self.keeping_alive(foreign.as_tensor(found, name))

    def keeping_alive(self, tensor: Tensor) -> Tensor:
        """The runtime's own tensors dangle once it is gone."""
        return tensors.over(memory.at_address(tensor.data_ptr(), tensor.nbytes, self), tensors.layout_of(tensor))

    def _method(self, name: str) -> Any:
        if name not in self._methods:
            self._methods[name] = self._loaded.load_method(name)
        return self._methods[name]


class DelegatedRunner:
    state = State()
    may_have_buffers = True

    def __init__(self, program: DelegatedProgram, method: Method) -> None:
        self._program = program
        self._method = method
        self.written_inputs = method.mutable_inputs

    def suits(self, inputs: Sequence[Any]) -> bool:
        return True

    def attribute(self, name: str) -> Tensor | None:
        declared = attribute_named(self._method, name)
        # The runtime would give a constant as a view of a read-only mapping.
        if declared is None or (declared.constant and name not in self._method.parameters):
            return None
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
