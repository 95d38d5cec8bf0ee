"""Shows how loading grows with a program's instructions and a data file's keys. Linux only."""

import concurrent.futures
import copy
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from executorch_go import DataMap, _load_program, load_ptd, save_ptd

TINY = Path(__file__).parents[1] / "tests/data/programs/phi3_lora/model.pte"


def lengthened(copies: int) -> tuple[bytes, int]:
    """The tiny joint graph many times over, on the same weights. 14 copies are as long as phi-3-mini."""
    from executorch.exir import schema
    from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

    file = deserialize_pte_binary(TINY.read_bytes())
    method = file.program.execution_plan[0]
    file.program.execution_plan[1:] = []
    original, first = copy.deepcopy(method), method.inputs[0]
    for _ in range(copies - 1):
        shift, part = len(method.values) - first, copy.deepcopy(original)

        def moved(indices: list[int], shift: int = shift) -> list[int]:
            return [index + shift if index >= first else index for index in indices]

        for value in part.values[first:]:
            if isinstance(value.val, schema.IntList | schema.TensorList | schema.OptionalTensorList):
                value.val.items = moved(value.val.items)
            elif isinstance(value.val, schema.Tensor) and value.val.allocation_info:
                value.val.allocation_info.memory_offset_low += method.non_const_buffer_sizes[1]
        for instruction in part.chains[0].instructions:
            instruction.instr_args.args = moved(instruction.instr_args.args)
        method.values += part.values[first:]
        method.inputs += moved(part.inputs)
        method.outputs += moved(part.outputs)
        method.chains[0].instructions += part.chains[0].instructions
        method.non_const_buffer_sizes[1] += original.non_const_buffer_sizes[1]
    return bytes(serialize_pte_binary(file, extract_delegate_segments=True)), len(method.chains[0].instructions)


def prepare(path: Path) -> object:
    return _load_program(path).load_method("forward")


def private_mib() -> float:
    return sum(map(int, re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text()))) / 1024


def measure(work: Callable[[Path], object], path: Path) -> tuple[float, float]:
    prepare(TINY)
    before, began = private_mib(), time.perf_counter()
    kept = work(path)
    seconds, added = time.perf_counter() - began, private_mib() - before
    del kept
    return seconds, added


def row(name: str, count: int, work: Callable[[Path], object], path: Path) -> list[Any]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, added = pool.submit(measure, work, path).result()
    return [name, count, seconds * 1e3, seconds * 1e6 / count, added]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        for copies in (14, 140):
            data, instructions = lengthened(copies)
            path.write_bytes(data)
            rows.append(row("verify, lower and bind instructions", instructions, prepare, path))
        for keys in (10_000, 100_000):
            save_ptd({f"layer.{i}.weight": torch.full((4,), float(i)) for i in range(keys)}, path)
            rows += [row("DataMap of keys", keys, DataMap, path), row("load_ptd of keys", keys, load_ptd, path)]
    print(
        "\n" + tabulate(rows, ["work", "count", "ms", "µs each", "private MiB"], "github", floatfmt=".0f", intfmt=",")
    )


if __name__ == "__main__":
    main()
