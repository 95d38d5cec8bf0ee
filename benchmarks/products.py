"""Times our two matrix kernels against ATen's and oneDNN's. The pass choose_products follows from this table."""

import itertools
import timeit
from collections.abc import Callable

import torch
from tabulate import tabulate

from executorch_go._engine.kernels import native, products
from executorch_go._native import go

WEIGHTS = [(512, 512), (1536, 576), (8192, 3072)]
ROWS = [1, 10, 64, 256, 1024]


def milliseconds(work: Callable[[], object]) -> float:
    once = timeit.timeit(work, number=1)
    return 1e3 * (once if once > 0.5 else min(timeit.repeat(work, number=1, repeat=max(3, min(int(0.1 / once), 50)))))


def compare(x: torch.Tensor, weight: torch.Tensor) -> list[float | None]:
    onednn = None
    if x.dtype is torch.float32 and not weight.is_contiguous():
        onednn = milliseconds(lambda: torch.ops.mkldnn._linear_pointwise(x, weight.T, None, "none", [], ""))
    panels, y = native.Kernel("panels", b"{}"), x.new_empty((len(x), weight.shape[1]))
    return [
        milliseconds(lambda: products.multiply(x, weight).to(x.dtype)),
        milliseconds(lambda: panels.run((x, weight, y))),
        milliseconds(lambda: torch.mm(x, weight, out=y)),
        onednn,
    ]


def main() -> None:
    table = []
    for dtype, shape, rows in itertools.product((torch.float32, torch.bfloat16, torch.float16), WEIGHTS, ROWS):
        # ATen takes many seconds on these.
        if dtype is torch.float16 and rows > 10:
            continue
        weight = torch.randn(shape).to(dtype)
        forward, backward = (compare(torch.randn(rows, w.shape[0]).to(dtype), w) for w in (weight.T, weight))
        table.append([str(dtype).removeprefix("torch."), shape, rows, *forward, *backward[:3]])
    print(f"{go.instruction_set()}, {torch.get_num_threads()} threads, best times in ms")
    headers = ["dtype", "W", "rows", "x @ W.T ours", "panels", "ATen", "oneDNN", "g @ W ours", "panels", "ATen"]
    print(tabulate(table, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
