"""Keeps a few numbers of each step's results, from which the distance between two results can be estimated."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go._engine.steps.observers import Recorder, tensors_in

_BUCKETS = 256
_CHUNK = 2**18
# Larger values, such as a mask's, are summed apart and as logarithms, since they would drown all others.
_EXTREME = 2.0**12
# What another order of the same sums comes to in float32, through a deep model.
_LEAST_ROUNDING = 1e-5


@functools.cache
def _signs() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (2 * _CHUNK,), generator=generator, dtype=torch.float64, device="cpu") * 2 - 1


@dataclasses.dataclass(frozen=True)
class Sketch:
    """Sums of the elements with fixed random signs. Those keep lengths and distances, within about 5%."""

    dtype: torch.dtype
    count: int
    # A row for ordinary values, and one for extreme ones.
    sums: Tensor
    extremes: int


def sketch_of(tensor: Tensor) -> Sketch:
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    sums = torch.zeros(2, _BUCKETS, dtype=torch.float64)
    extremes = 0
    for number, chunk in enumerate(flat.split(_CHUNK)):
        values = chunk.double().nan_to_num(nan=1e300)
        is_extreme = values.abs() >= _EXTREME
        extremes += int(is_extreme.sum())
        logarithms = values.abs().log().copysign(values)
        parts = torch.stack([values.masked_fill(is_extreme, 0), logarithms.where(is_extreme, 0)])
        signed = parts * _signs()[number % _CHUNK :][: len(values)]
        sums += torch.nn.functional.pad(signed, (0, -len(values) % _BUCKETS)).view(2, -1, _BUCKETS).sum(1)
    return Sketch(tensor.dtype, len(flat), sums, extremes)


def relative_change(old: Sequence[Sketch], new: Sequence[Sketch]) -> float:
    """The greatest among a step's results. One that was computed again, to save memory, has more on one side."""
    changes = [0.0]
    for before, after in zip(old, new, strict=False):
        if before.count != after.count:
            return math.inf
        distances = (after.sums - before.sums).norm(dim=1)
        # A difference of logarithms is a relative change already.
        scales = torch.tensor([float(before.sums[0].norm()), math.sqrt(before.extremes)], device=distances.device)
        changes += (distances / scales).where(distances > 0, 0).tolist()
    return max(changes)


class Sketcher(Recorder):
    watches_setup = True

    def __init__(self) -> None:
        self.by_instruction: dict[int, list[Sketch]] = collections.defaultdict(list)

    def call(self, work: Callable[[], list[Any]]) -> list[Any]:
        return work()

    def timed(self, work: Callable[[], Any], name: str, instruction: int) -> Any:
        return work()

    def results(self, value: object, instruction: int) -> None:
        self.by_instruction[instruction] += [sketch_of(tensor) for tensor in tensors_in(value) if tensor.numel()]

    def rounding(self) -> float:
        """The relative change that rounding may explain. That of the coarsest dtype shows in all steps after it."""
        dtypes = {sketch.dtype for results in self.by_instruction.values() for sketch in results}
        narrow = dtypes & {torch.float16, torch.bfloat16}
        return max([_LEAST_ROUNDING, *(2 * torch.finfo(dtype).eps for dtype in narrow)])
