"""Times a phi-3 LoRA training step on short inputs, in this package and in ExecuTorch's wheel."""

import argparse
import contextlib
import dataclasses
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import export_phi3_lora
import torch
from tabulate import tabulate
from turns import Contestant

DEFAULT_CASES = ["tiny-float32-10", "wide-float32-10"]
ROUNDS = 7
# If ExecuTorch needs this long for its first step, it is timed only once more.
SLOW_SECONDS = 5


@dataclasses.dataclass
class Machine:
    bytes_per_second: float
    flops: float

    @staticmethod
    def measure() -> "Machine":
        block, square = torch.ones(2**28), torch.randn(2048, 2048)
        packed = square.to_mkldnn()
        products = [lambda: square @ square, lambda: torch.nn.functional.linear(packed, packed)]
        fastest = min(min(timeit.repeat(product, number=1, repeat=7)) for product in products)
        return Machine(block.nbytes / min(timeit.repeat(block.sum, number=1, repeat=7)), 2 * 2048**3 / fastest)

    def floor(self, size: str, dtype: str, tokens: int) -> float:
        """The least time for the frozen products: each weight is used twice, except the first layer's qkv."""
        hidden, intermediate, _, layers, vocabulary = export_phi3_lora.SIZES[size]
        elements = 2 * (layers * hidden * (4 * hidden + 3 * intermediate) + hidden * vocabulary) - 3 * hidden**2
        itemsize: int = getattr(torch, dtype).itemsize
        return max(elements * itemsize / self.bytes_per_second, 2 * tokens * elements / self.flops)


def exported(case: str, exports: Path) -> Path:
    size, dtype, tokens = case.split("-")
    if not (exports / case / "expected.safetensors").exists():
        weights = "split" if size == "mini" else "external"
        options = ["--size", size, "--dtype", dtype, "--tokens", tokens, "--weights", weights]
        subprocess.run([sys.executable, export_phi3_lora.__file__, exports / case, *options], check=True)
    return exports / case


def run_case(case: str, folder: Path, machine: Machine) -> list[list[str]]:
    size, dtype, length = case.split("-")
    repeats = 50 if size == "tiny" else 1
    # ExecuTorch needs 30 GB for mini.
    names = ["executorch_go", "ExecuTorch"] if size != "mini" and dtype == "float32" else ["executorch_go"]
    for path in folder.glob("*.ptd"):
        with path.open("rb") as file:  # so that whoever goes first does not wait for the disk
            while file.read(2**24):
                pass
    with contextlib.ExitStack() as stack:
        field = {
            name: stack.enter_context(contextlib.closing(Contestant("training_contestant.py", name, folder)))
            for name in names
        }
        ours, no_grad = field["executorch_go"], []
        ours.ask("step", 2, watch=True)
        ours.ask("check")
        ours.ask("no_grad")
        for turn in range(ROUNDS):
            for contestant in field.values():
                if turn == 0 or contestant is ours or contestant.first < SLOW_SECONDS:
                    contestant.steps.append(contestant.ask("step", repeats))
            no_grad.append(ours.ask("no_grad", repeats))

    floor = machine.floor(size, dtype, int(length))
    return [
        [
            f"{size}, {dtype}, {length}" if contestant is ours else "",
            name,
            f"{contestant.step() * 1e3:,.2f}",
            f"{contestant.first * 1e3:,.0f}",
            f"{contestant.added_mib():,.0f}",
            f"{statistics.median(no_grad) * 1e3:,.2f}" if contestant is ours else "",
            f"{floor * 1e3:,.2f}" if contestant is ours else "",
        ]
        for name, contestant in field.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="SIZE-DTYPE-TOKENS")
    parser.add_argument("--exports", type=Path, help="keep and reuse exports here; by default each is deleted")
    args = parser.parse_args()

    machine, rows = Machine.measure(), []
    for case in args.cases:
        with tempfile.TemporaryDirectory() as scratch:
            rows += run_case(case, exported(case, args.exports or Path(scratch)), machine)
    print(
        f"{torch.get_num_threads()} threads, {machine.bytes_per_second / 1e9:.0f} GB/s,",
        f"{machine.flops / 1e9:.0f} GFLOP/s",
    )
    headers = ["Program, dtype, tokens", "", "Step, ms", "Load and first step, ms", "Private memory, MiB"]
    print(tabulate(rows, [*headers, "`no_grad` call, ms", "Floor, ms"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
