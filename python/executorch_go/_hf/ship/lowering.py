"""Takes a decoder through ExecuTorch's exporter, to an XNNPACK program that holds no weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.gemm_configs import LinearConfig
from executorch.backends.xnnpack.partition.config.generic_node_configs import GeluConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch.export import Dim, ExportedProgram

from executorch_go import _quiet
from executorch_go._hf.ship import shortcuts, stages

_BASE, _ADAPTER = "base", "adapter"


def _is_adapters(node: torch.fx.Node) -> bool:
    return node.op == "placeholder" and "_lora_" in node.name


class _LinearWithAdapterOutside(LinearConfig):  # type: ignore[misc]
    """Hands LoRA's weights to XNNPACK at each call.

    Weights that it holds itself are known only by a hash of their first values, and it caches them by that name.
    """

    def get_deps(self, node: torch.fx.Node, program: ExportedProgram) -> Any:
        weight = node.args[1]
        assert isinstance(weight, torch.fx.Node)
        self.force_non_static_weights_for_f32_linear = _is_adapters(weight)
        return super().get_deps(node, program)


def lowered(
    decoder: torch.nn.Module, most_tokens: int, constants: Mapping[str, object], begin: Callable[[str], object]
) -> tuple[bytes, Any]:
    """Returns the program, and its base's .ptd in pieces. Each of `constants` becomes a method that returns it."""
    with (
        _quiet.without_prints(),
        shortcuts.while_tracing(),
        shortcuts.remembering_shapes(),
        shortcuts.decomposing_once(),
        torch.no_grad(),
    ):
        begin(stages.TRACING)
        traced = _trace(decoder, most_tokens)
        begin(stages.DELEGATING)
        # XNNPACK computes the exact GELU even where a model asks for the approximate one.
        usable = [each for each in ALL_PARTITIONER_CONFIGS if each is not GeluConfig]
        configs = [_LinearWithAdapterOutside if each is LinearConfig else each for each in usable]
        edge = to_edge_transform_and_lower(
            traced,
            partitioner=[XnnpackPartitioner(configs)],
            compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
            constant_methods=dict(constants),
        )
        begin(stages.EMITTING)
        emitted = edge.to_executorch(
            ExecutorchBackendConfig(
                do_quant_fusion_and_const_prop=True,
                memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
                sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
                external_constants=lambda node: _ADAPTER if _is_adapters(node) else _BASE,
            )
        )
    return bytes(emitted.buffer), emitted._tensor_data[_BASE]


def _trace(decoder: torch.nn.Module, most_tokens: int) -> ExportedProgram:
    # A named Dim would demand proofs about min(count, 128) that the tracer cannot give.
    count = Dim.DYNAMIC(min=1, max=most_tokens)
    # The tracer takes a size of 1 for a fixed one.
    example = min(3, most_tokens)
    inputs = (torch.ones(1, example, dtype=torch.long, device="cpu"), torch.arange(example, device="cpu"))
    with torch.device("cpu"):
        traced = torch.export.export(decoder, inputs, dynamic_shapes=({1: count}, {0: count}), strict=False)
    for node in traced.graph.find_nodes(op="placeholder"):
        node.meta.setdefault("custom", {})["delegate_constant_tag"] = _BASE
    return traced
