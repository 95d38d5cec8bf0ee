"""Times a phi-3 LoRA training step in this package, ExecuTorch's wheel and eager PEFT. Linux only.

Each runs in its own process, and they take turns step by step, so that noise hits all alike.
"""

import argparse
import contextlib
import dataclasses
import re
import select
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import export_phi3_lora
import matplotlib.pyplot as plt
import torch
from tabulate import tabulate

DEFAULT_CASES = ["tiny-float32-10", "wide-float32-10", "wide-bfloat16-10", "wide-float32-64", "wide-float32-512"]
LABELS = {"ours": "executorch_go", "eager": "eager PEFT", "executorch": "ExecuTorch", "float32": "ours in float32"}
ROUNDS = 7
# A rival that needs this long for its first step is timed only once more.
SLOW_SECONDS = 15


class Contestant:
    def __init__(self, name: str, folder: Path) -> None:
        script = str(Path(__file__).with_name("contestant.py"))
        command = [sys.executable, script, "ours" if name == "float32" else name, str(folder)]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by close)
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, text=True, bufsize=1
        )
        self._reply()
        self._baseline = self._peak = self._private_mib()
        self.first = self.ask("step", watch=True)
        self.steps: list[float] = []

    def _private_mib(self) -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return sum(int(kib) for kib in re.findall(r"RssAnon:\s+(\d+)", status)) / 1024

    def _reply(self) -> str:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self._process.args!r} failed:\n{self._log.read()}")
        return line

    def ask(self, task: str, count: int = 1, *, watch: bool = False) -> float:
        """Watching samples the memory every 2 ms, which takes a little time from the task."""
        assert self._process.stdout is not None
        print(task, count, file=self._process.stdin)
        while watch:
            watch = not select.select([self._process.stdout], [], [], 0.002)[0]
            self._peak = max(self._peak, self._private_mib())
        return float(self._reply())

    def added_mib(self) -> float:
        return self._peak - self._baseline

    def step(self) -> float:
        return statistics.median(self.steps)

    def close(self) -> None:
        self._process.communicate()
        self._log.close()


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

    def limit(self, size: str, dtype: str, tokens: int) -> float:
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


def rivals(size: str, dtype: str, tokens: int) -> list[str]:
    """ExecuTorch needs 30 GB for mini, and is left out of long inputs to save time."""
    if size == "mini":
        return []
    if dtype != "float32":
        return ["float32"]
    return ["eager", "executorch"] if tokens <= 64 else ["eager"]


def run_case(case: str, exports: Path, machine: Machine) -> dict[str, float]:
    size, dtype, length = case.split("-")
    repeats = 50 if size == "tiny" else 1
    names = ["ours", *rivals(size, dtype, int(length))]
    folders = {name: exported(case.replace(dtype, name) if name == "float32" else case, exports) for name in names}
    for path in {path for folder in folders.values() for path in folder.glob("*.ptd")}:
        with path.open("rb") as file:  # so that whoever goes first does not wait for the disk
            while file.read(2**24):
                pass
    with contextlib.ExitStack() as stack:
        field = {name: stack.enter_context(contextlib.closing(Contestant(name, folders[name]))) for name in names}
        ours, no_grad = field["ours"], []
        ours.ask("step", 2, watch=True)
        ours.ask("check")
        ours.ask("no_grad")
        for turn in range(ROUNDS):
            for name, contestant in field.items():
                if turn == 0 or name != "executorch" or contestant.first < SLOW_SECONDS:
                    contestant.steps.append(contestant.ask("step", repeats, watch=turn == 0 and name != "ours"))
            no_grad.append(ours.ask("no_grad", repeats))
        prepare = ours.ask("prepare", 5)

    rows = [
        [
            *(LABELS[name], f"{c.step() * 1e3:,.1f}", f"{c.step() / ours.step():.2f}"),
            *(("", "") if name == "eager" else (f"{c.first * 1e3:,.0f}", f"{c.first / ours.first:.1f}")),
            f"{c.added_mib():,.0f}",
        ]
        for name, c in field.items()
    ]
    headers = [case, "step, ms", "/ ours", "load + first step, ms", "/ ours", "private MiB"]
    print("\n" + tabulate(rows, headers, "github", disable_numparse=True))
    print(
        f"Gradients match eager. As shares of our step: the machine's limit "
        f"{machine.limit(size, dtype, int(length)) / ours.step():.0%}, a no_grad call "
        f"{statistics.median(no_grad) / ours.step():.0%}, verifying, lowering and binding {prepare / ours.step():.1%} "
        f"({prepare * 1e3:.0f} ms)",
        flush=True,
    )
    return {name: contestant.step() for name, contestant in field.items()}


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    contested = {case: steps for case, steps in results.items() if "eager" in steps}
    figure, axes = plt.subplots(len(contested), squeeze=False, figsize=(7, 1.3 * len(contested)), layout="constrained")
    for panel, (case, steps) in zip(axes[:, 0], contested.items(), strict=True):
        colors = ["tab:blue" if name == "ours" else "silver" for name in steps]
        bars = panel.barh([LABELS[name] for name in steps], list(steps.values()), color=colors)
        panel.bar_label(bars, [f" {seconds * 1e3:,.1f} ms" for seconds in steps.values()])
        panel.set_title("{}, {}, {} tokens".format(*case.split("-")), loc="left", fontsize=10)
        panel.set(xticks=[], xlim=(0, 1.25 * max(steps.values())), frame_on=False)
        panel.invert_yaxis()
    figure.suptitle("One phi-3 LoRA training step (shorter is better)")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="SIZE-DTYPE-TOKENS")
    parser.add_argument("--exports", type=Path, help="keep and reuse exports here; by default each is deleted")
    parser.add_argument("--chart", type=Path, help="draw the step times into this image")
    args = parser.parse_args()

    machine = Machine.measure()
    print(
        f"{torch.get_num_threads()} threads, {machine.bytes_per_second / 1e9:.0f} GB/s,",
        f"{machine.flops / 1e9:.0f} GFLOP/s",
    )
    results = {}
    for case in args.cases:
        with tempfile.TemporaryDirectory() as scratch:
            results[case] = run_case(case, args.exports or Path(scratch), machine)
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
