"""The two functions of pyext/products.go, which are no methods of its api."""

import msgspec

from executorch_go._native.runtime import call


def instruction_set() -> str:
    return msgspec.json.decode(call("pyext_InstructionSet"), type=str)


def multiply(
    *, y: int, x: int, weight: int, dtype: str, sizes: tuple[int, int, int], transposed: bool, openmp: int, threads: int
) -> None:
    """Takes addresses. `sizes` are the rows, the depth and the width."""
    call("pyext_Multiply", y, x, weight, dtype, *sizes, transposed, openmp, threads)
