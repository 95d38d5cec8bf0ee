"""Times saving and loading 1 GB of tensors against safetensors, and load_into against a bare pread. Linux only."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tabulate import tabulate

from executorch_go import MmapDataLoader, load_ptd, save_ptd

ROUNDS = 16


def race(name: str, ours: Callable[[], object], theirs: Callable[[], object]) -> list[object]:
    seconds: tuple[list[float], list[float]] = ([], [])
    for turn in range(ROUNDS):
        # Whoever goes second finds freshly freed pages, so they alternate.
        for times, work in list(zip(seconds, (ours, theirs), strict=True))[:: 1 if turn % 2 else -1]:
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
    mine, other = map(statistics.median, seconds)
    return [name, mine * 1e3, other * 1e3, mine / other, min(seconds[0]) / min(seconds[1])]


def read_all(tensors: Mapping[str, Any]) -> float:
    return sum(float(tensor.sum()) for tensor in tensors.values())


def main() -> None:
    tensors = {f"layer.{index}.weight": torch.randn(2000, 2000) for index in range(64)}
    # In memory a sync is free, which leaves it out of our time: safetensors makes none.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        ptd, other = Path(folder, "a.ptd"), Path(folder, "a.safetensors")
        rows = [
            race("save / safetensors", lambda: save_ptd(tensors, ptd), lambda: save_file(tensors, other)),
            race("load and read / safetensors", lambda: read_all(load_ptd(ptd)), lambda: read_all(load_file(other))),
        ]
        with MmapDataLoader(ptd) as loader, ptd.open("rb") as file:
            target = bytearray(b"1") * loader.size()
            rows.append(
                race(
                    "load_into / pread",
                    lambda: loader.load_into(0, target),
                    lambda: os.preadv(file.fileno(), [target], 0),
                )
            )
    print(
        "\n"
        + tabulate(rows, ["1 GB", "ours, median ms", "theirs", "ratio", "ratio of the best"], "github", floatfmt=".2f")
    )


if __name__ == "__main__":
    main()
