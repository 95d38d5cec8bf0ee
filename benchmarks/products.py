"""Times our matrix product's two ways against ATen. The table in internal/kernels/product follows from this one."""

import itertools
import timeit
from collections.abc import Callable

import msgspec
import torch
from tabulate import tabulate

from executorch_go._engine.kernels import native
from executorch_go._native import go
from executorch_go._native.messages import ProductChoice, ProductSettings, Provider

WEIGHTS = [(512, 512), (1536, 576), (8192, 3072)]
ROWS = [1, 10, 64, 256, 1024]


def milliseconds(work: Callable[[], object]) -> float:
    once = timeit.timeit(work, number=1)
    return 1e3 * (once if once > 0.5 else min(timeit.repeat(work, number=1, repeat=max(3, min(int(0.1 / once), 50)))))


def kernel_of(provider: Provider) -> native.Kernel:
    settings = ProductSettings(ProductChoice(0, few=provider, many=provider), has_bias=False, packed=None)
    return native.Kernel("product", msgspec.json.encode(settings))


def compare(x: torch.Tensor, weight: torch.Tensor) -> list[float]:
    gemv, gemm, y = kernel_of("gemv"), kernel_of("gemm"), x.new_empty((len(x), weight.shape[1]))
    return [
        milliseconds(lambda: gemv.run((x, weight, y))),
        milliseconds(lambda: gemm.run((x, weight, y))),
        milliseconds(lambda: torch.mm(x, weight, out=y)),
    ]


def main() -> None:
    table = []
    for dtype, shape, rows in itertools.product((torch.float32, torch.bfloat16, torch.float16), WEIGHTS, ROWS):
        # ATen takes many seconds on these.
        if dtype is torch.float16 and rows > 10:
            continue
        weight = torch.randn(shape).to(dtype)
        forward, backward = (compare(torch.randn(rows, w.shape[0]).to(dtype), w) for w in (weight.T, weight))
        table.append([str(dtype).removeprefix("torch."), shape, rows, *forward, *backward])
    print(f"{go.instruction_set()}, {torch.get_num_threads()} threads, best times in ms")
    headers = ["dtype", "W", "rows", "x @ W.T GEMV", "GEMM", "ATen", "g @ W GEMV", "GEMM", "ATen"]
    print(tabulate(table, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
