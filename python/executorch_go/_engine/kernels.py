"""Our own kernels, by the names that Go's passes give them.

Each entry is given a step, whose `settings` the pass chose, and returns a function of the step's arguments. That must
return new tensors, which the step loop converts to the declared dtypes, and must work in a forked child, without Go.
"""

from collections.abc import Callable
from typing import Any

from executorch_go._engine import products
from executorch_go._native.messages import Step

KERNELS: dict[str, Callable[[Step], Callable[..., Any]]] = {
    "product": products.kernel_for,
}
