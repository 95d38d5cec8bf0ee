"""Takes a module through ExecuTorch's exporter, to a joint graph that holds none of its parameters and buffers."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchBackendConfig
from executorch.exir.emit._emitter import _Emitter
from executorch.exir.program._program import _generate_edge_program
from executorch.exir.schema import TensorDataLocation
from torch.export import Dim, ExportedProgram
from torch.export.experimental import _export_forward_backward

from executorch_go import _quiet
from executorch_go._errors import Code, Error
from executorch_go._files.program import Program
from executorch_go._files.source import BufferSource
from executorch_go._hf import screen
from executorch_go._hf.export import shortcuts


def joint_program(
    module: torch.nn.Module,
    inputs: Sequence[str],
    keys: Mapping[str, str],
    *,
    rows: range,
    max_length: int,
    begin: Callable[[str], object],
) -> bytes:
    """The module takes tensors of tokens, all of one shape, under the names in `inputs`.

    `keys` has the key in the data files for each name of a parameter or a buffer.
    """
    with _quiet.without_prints(), shortcuts.while_tracing():
        begin(screen.FORWARD)
        forward = _trace(module, inputs, rows, max_length)
        begin(screen.BACKWARD)
        joint = _export_forward_backward(forward)
        _require_no_state(joint)
        _replace_empty_permuted(joint)
        _replace_squared_sizes(joint)
        with shortcuts.remembering_shapes(), shortcuts.without_source(), shortcuts.making_views_at_once():
            program = _lower(joint, keys, begin)
    _require_bounds(program, (rows[-1], max_length))
    return program


def _trace(module: torch.nn.Module, inputs: Sequence[str], rows: range, max_length: int) -> ExportedProgram:
    sizes = {1: Dim("length", min=1, max=max_length)}
    if len(rows) > 1:
        sizes[0] = Dim("batch", min=rows[0], max=rows[-1])
    # The tracer takes a size of 1 for a fixed one. A size at its bound may be taken for that of a table.
    example = (rows[:2][-1], min(max_length, 3))
    examples = {name: torch.ones(example, dtype=torch.long) for name in inputs}
    return torch.export.export(module, (), examples, dynamic_shapes=dict.fromkeys(inputs, sizes), strict=False)


def _require_no_state(joint: ExportedProgram) -> None:
    changed = list(joint.graph_signature.buffers_to_mutate.values())
    if changed:
        raise Error(f"a call changes its buffer {changed[0]!r}, and an export keeps no state", Code.NOT_SUPPORTED)


def _replace_empty_permuted(joint: ExportedProgram) -> None:
    """ExecuTorch's runtime has no kernel for it. SiLU's backward pass has one, and needs only its shape.

    `empty` would not do: the operator that ExecuTorch makes of that fixes dynamic sizes at those of the example.
    """
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.empty_permuted.default):
        node.target = torch.ops.aten.full.default
        node.args = (node.args[0], 0)


def _replace_squared_sizes(joint: ExportedProgram) -> None:
    """A .pte has products of sizes, but no powers."""
    for node in joint.graph.find_nodes(op="call_function", target=operator.pow):
        if node.args[1] == 2:
            node.target = operator.mul
            node.args = (node.args[0], node.args[0])


def _lower(joint: ExportedProgram, keys: Mapping[str, str], begin: Callable[[str], object]) -> bytes:
    signature = joint.graph_signature
    external = {*signature.inputs_to_parameters, *signature.inputs_to_buffers}
    begin(screen.LOWERING)
    # Backward graphs hold a few operators outside the core ATen set, which the validity check refuses.
    config = EdgeCompileConfig(_check_ir_validity=False)
    # This is to_edge without its first step, which would trace the whole graph again to decompose what already is.
    edge = EdgeProgramManager(_generate_edge_program(config, joint), compile_config=config)
    begin(screen.EMITTING)
    backend = ExecutorchBackendConfig(external_constants=lambda node: "data" if node.target in external else None)
    with _emitting_only_keys(keys):
        return bytes(edge.to_executorch(backend).buffer)


@contextlib.contextmanager
def _emitting_only_keys(keys: Mapping[str, str]) -> Iterator[None]:
    """The emitter would read, hash and keep each external tensor, to write a .ptd of them."""
    emit = _Emitter._tensor_spec_to_evalue

    def emit_without_contents(emitter: Any, spec: Any, tag: str | None = None) -> Any:
        info = spec.extra_tensor_info
        if info is not None and info.location == TensorDataLocation.EXTERNAL and spec.const:
            info.fully_qualified_name = keys[info.fully_qualified_name]
            spec.const = False
        return emit(emitter, spec, tag)

    with mock.patch.object(_Emitter, "_tensor_spec_to_evalue", emit_without_contents):
        yield


def _require_bounds(program: bytes, bounds: tuple[int, int]) -> None:
    """The stages after the first narrow a dynamic size with no error."""
    for declared in Program(BufferSource(program)).main_method().inputs:
        if declared.layout is None or declared.layout.sizes != bounds:
            raise Error(f"the exporter fixed the shape of its inputs at {declared.layout}", Code.NOT_SUPPORTED)
