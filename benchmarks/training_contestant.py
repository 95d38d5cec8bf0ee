"""One side of training.py. It takes its name, and the folder of an export."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from turns import Tasks, serve


class Job:
    def __init__(self, folder: Path) -> None:
        _, self.dtype, _ = folder.name.split("-")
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


if __name__ == "__main__":
    serve({"executorch_go": ours, "ExecuTorch": executorch}[sys.argv[1]](Job(Path(sys.argv[2]))))
