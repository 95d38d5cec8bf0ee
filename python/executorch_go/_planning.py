"""What planning is told of this process. Running and verifying both ask here, so they get the same plan.

It imports torch only for the schemas of operators that are not common.
"""

import os
import sys
import warnings
from collections.abc import Iterable

from executorch_go._caller import stacklevel_of_user
from executorch_go._errors import Error
from executorch_go._native import go
from executorch_go._native.messages import Method, RunnerOptions

KERNELS_SWITCH = "EXECUTORCH_GO_KERNELS"
PASSES_SWITCH = "EXECUTORCH_GO_PASSES"
# A smaller tensor is not worth planning for. Tiles are sized from this too.
LARGE_BYTES = 2**18


def allows_kernels() -> bool:
    return os.environ.get(KERNELS_SWITCH) != "0"


def wants_int8(precision: object, device_type: str = "cpu") -> bool:
    if precision not in (None, "int8"):
        raise Error(f"precision must be None or 'int8', not {precision!r}")
    has_kernels = device_type == "cpu" and allows_kernels() and os.environ.get(PASSES_SWITCH) != "0"
    if precision and not (has_kernels and go.gains_from_int8()):
        warnings.warn(
            "precision='int8' gains nothing here: it needs our kernels, and AVX2 or Arm's dot product",
            stacklevel=stacklevel_of_user(),
        )
    return precision is not None


def uncommon_operators(methods: Iterable[Method]) -> set[str]:
    return {name for method in methods for name in method.operators} - go.tables().common_operators.keys()


def options_with(writes: dict[str, tuple[int, ...]], device_type: str = "cpu") -> RunnerOptions:
    return RunnerOptions(
        writes,
        on_cpu=device_type == "cpu",
        threads=sys.modules["torch"].get_num_threads() if "torch" in sys.modules else os.cpu_count() or 1,
        kernels=allows_kernels(),
        unfused=False,
        plain=os.environ.get(PASSES_SWITCH) == "0",
        large_bytes=LARGE_BYTES,
        planners=0,
    )


def options_for(methods: Iterable[Method], device_type: str = "cpu") -> RunnerOptions:
    writes = {}
    for name in uncommon_operators(methods):
        from executorch_go._engine.operators import lookup

        kernel = lookup.find(name, device_type)
        if kernel is not None:
            writes[name] = kernel.writes
    return options_with(writes, device_type)
