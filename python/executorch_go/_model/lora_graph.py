"""What a program's graph says of its LoRA weights. It is read at load, so saving needs no file."""

import dataclasses
from typing import Any

import torch

from executorch_go._files.datamap import Entry
from executorch_go._files.layout import from_wire
from executorch_go._files.program import Program, literal_of
from executorch_go._model.lora_names import factor_of

_FLOAT32_EPSILON = torch.finfo(torch.float32).eps


@dataclasses.dataclass(frozen=True)
class Update:
    """How the graph applies one pair of factors."""

    scale: float
    # The relative error with which the graph holds its scale.
    rounding: float
    # True if their product is added to a weight, as under `target_parameters`.
    merged: bool
    # How many matrices, each with factors of its own, that weight stacks.
    stacked: int
    # The name of the adapted weight, if the file has one.
    base: str


@dataclasses.dataclass(frozen=True)
class LoraGraph:
    # By the name of each factor. A pair that is applied in an unusual way has no entry.
    updates: dict[str, Update]
    # True if a factor is frozen inside the .pte, where it has no name.
    has_unnamed_factors: bool


def read(program: Program) -> LoraGraph:
    updates: dict[str, Update] = {}
    has_unnamed_factors = False
    for method in [] if program.delegated else program.user_methods():
        if not any(map(factor_of, [*method.parameters, *method.named_tensors])):
            continue
        for wire in program.low_rank_updates(method):
            scale, rounding = _scale_of(program, wire["scale"])
            update = Update(scale, rounding, merged=wire["merged"], stacked=wire["stacked"], base=wire["base"] or "")
            updates |= dict.fromkeys(filter(None, wire["factors"]), update)
            has_unnamed_factors |= "" in wire["factors"] and wire["base"] is not None
    return LoraGraph(updates, has_unnamed_factors)


def _scale_of(program: Program, slot: dict[str, Any]) -> tuple[float, float]:
    if slot["kind"] == "literal":
        return float(literal_of(slot) or 0), _FLOAT32_EPSILON
    scale = Entry(from_wire(slot["layout"]), program.sources.range(slot["range"])).tensor()
    if scale.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64):
        return torch.nan, 0.0
    return float(scale), max(torch.finfo(scale.dtype).eps if scale.is_floating_point() else 0, _FLOAT32_EPSILON)
