"""What planning is told of this process. Running and verifying both ask here, so they get the same plan.

It imports torch only for the schemas of operators that are not common.
"""

import os
from collections.abc import Iterable

from executorch_go._native import go
from executorch_go._native.messages import Method, RunnerOptions

KERNELS_SWITCH = "EXECUTORCH_GO_KERNELS"
PASSES_SWITCH = "EXECUTORCH_GO_PASSES"


def uncommon_operators(methods: Iterable[Method]) -> set[str]:
    return {name for method in methods for name in method.operators} - go.tables().common_operators.keys()


def options_with(writes: dict[str, tuple[int, ...]], device_type: str = "cpu") -> RunnerOptions:
    return RunnerOptions(
        writes,
        kernels=device_type == "cpu" and os.environ.get(KERNELS_SWITCH) != "0",
        plain=os.environ.get(PASSES_SWITCH) == "0",
    )


def options_for(methods: Iterable[Method], device_type: str = "cpu") -> RunnerOptions:
    writes = {}
    for name in uncommon_operators(methods):
        from executorch_go._engine import operators

        kernel = operators.find(name, device_type)
        if kernel is not None:
            writes[name] = kernel.writes
    return options_with(writes, device_type)
