"""Our own kernels, by the names that Go's passes give them.

Each is made of a step, whose `settings` the pass chose, and is a function of the step's arguments. That must return
new tensors, which the step loop converts to the declared dtypes, and must work in a forked child, without Go.
"""

import torch

from executorch_go._engine.kernels import edges, experts, fused, native, noise, packed, products, tiles
from executorch_go._engine.steps.binding import Binder, Function
from executorch_go._engine.steps.inner import InnerPlan
from executorch_go._native.messages import Step, Steps


class Kernels:
    """Makes the kernels of one plan, and of the plans inside it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._native = native.Shared()

    def binder(self, plan: Steps) -> Binder:
        return Binder(plan, self._device, self._kernel_for)

    def _kernel_for(self, step: Step) -> Function:
        match step.kernel:
            case "product":
                return products.kernel_for(step, self._native)
            case "experts":
                return experts.Experts(step, self._native)
            case "packed_rows":
                return packed.lookup_for(step)
            case "random_state":
                return torch.get_rng_state
            case "noise":
                return noise.mask
            case "tiles":
                return tiles.Tiles(step, InnerPlan(step.inner, self.binder))
            case "mask_edges":
                return edges.MaskEdges(step, InnerPlan(step.inner, self.binder))
            case _:
                return fused.Fused(step, InnerPlan(step.inner, self.binder), self._native)
