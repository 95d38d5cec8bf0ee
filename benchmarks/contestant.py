"""One side of training.py, in a process of its own.

It prints "ready" after its imports. It then answers each line, a task and a count, with the median seconds.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

Tasks = dict[str, Callable[[], Any]]


class Job:
    def __init__(self, folder: Path) -> None:
        self.size, self.dtype, _ = folder.name.split("-")
        self.program, self.data = str(folder / "model.pte"), sorted(map(str, folder.glob("*.ptd")))
        self.expected = load_file(folder / "expected.safetensors")
        self.inputs = self.expected["input.0"], self.expected["input.1"]


def ours(job: Job) -> Callable[[], Tasks]:
    from executorch_go import _load_for_executorch_for_training, load

    def start() -> Tasks:
        trainer = _load_for_executorch_for_training(job.program, job.data)
        models: list[torch.nn.Module] = []

        def check() -> None:
            tolerance = 1e-3 if job.dtype == "float32" else 5e-2
            for name, gradient in trainer.named_gradients().items():
                want = job.expected[f"grad.{name}"]
                torch.testing.assert_close(gradient, want, rtol=tolerance, atol=tolerance * float(want.abs().max()))

        @torch.no_grad()
        def evaluate() -> None:
            models[:] = models or [load(job.program, job.data)]
            models[0](*job.inputs)

        return {
            "step": lambda: trainer.forward_backward("forward", job.inputs),
            "prepare": lambda: _load_for_executorch_for_training(job.program, job.data).named_parameters(),
            "no_grad": evaluate,
            "check": check,
        }

    return start


def executorch(job: Job) -> Callable[[], Tasks]:
    from executorch.extension.pybindings.portable_lib import _load_for_executorch

    def start() -> Tasks:
        module = _load_for_executorch(job.program, *job.data)
        return {"step": lambda: module.forward(job.inputs)}

    return start


def eager(job: Job) -> Callable[[], Tasks]:
    from export_phi3_lora import build

    def start() -> Tasks:
        model = build(job.size, getattr(torch, job.dtype))

        def step() -> None:
            model.zero_grad()
            model(*job.inputs).backward()

        return {"step": step}

    return start


def main() -> None:
    start = {"ours": ours, "executorch": executorch, "eager": eager}[sys.argv[1]](Job(Path(sys.argv[2])))
    print("ready", flush=True)
    tasks: Tasks = {}
    for line in sys.stdin:
        task, count = line.split()
        seconds = []
        for _ in range(int(count)):
            began = time.perf_counter()
            tasks = tasks or start()
            tasks[task]()
            seconds.append(time.perf_counter() - began)
        print(statistics.median(seconds), flush=True)


if __name__ == "__main__":
    main()
