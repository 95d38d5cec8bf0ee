"""Times training on an int4 base, against our own bfloat16 step and against PEFT's QLoRA."""

import argparse
import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path

import lengths
from tabulate import tabulate
from turns import Contestant

import executorch_go

LABELS = {
    "ours": "executorch_go, bfloat16 base",
    "ours-int4": "executorch_go, int4 base",
    "bitsandbytes-bfloat16": "PEFT, bitsandbytes NF4",
    "bitsandbytes-float32": "The same, computing in float32",
    "torchao-bfloat16": "PEFT, torchao NF4",
    "torchao-float32": "The same, computing in float32",
}
OURS = ("ours", "ours-int4")


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    tokens: int
    contestants: tuple[str, ...]
    # "step", or "call" for the forward pass alone.
    task: str = "step"
    # With none, the first step is the one that is timed, and includes loading.
    rounds: int = 3
    # Each round gives the median of this many.
    count: int = 1
    limit: int = 0


CASES = {
    "step": Case("phi3x2", 512, tuple(LABELS)),
    "call": Case("phi3x2", 1, OURS, task="call", rounds=9, count=9),
    "smol": Case("smol", 512, OURS),
    "phi3": Case("phi3", 2048, ("ours-int4",), rounds=0, limit=1152 * lengths.MIB),
}
# It takes 10 GB of disk, and a quarter of an hour.
ONLY_ON_REQUEST = "phi3"


def prepared(case: Case, exports: Path) -> Path:
    folder = lengths.prepared(lengths.Case(case.model, "bfloat16", case.tokens), exports)
    if not (folder / "run-int4").exists():
        print(executorch_go.quantize(shutil.copytree(folder / "run", folder / "run-int4")))
    return folder


def rows_of(case: Case, folder: Path) -> list[list[str]]:
    field: dict[str, Contestant] = {}
    with contextlib.ExitStack() as stack:
        for name in case.contestants:
            contestant = Contestant("lengths_contestant.py", name, folder, "bfloat16", case.tokens, case.limit)
            field[name] = stack.enter_context(contextlib.closing(contestant))
            contestant.steps = [] if case.rounds else [contestant.first]
        for turn in range(case.rounds):
            for contestant in field.values():
                contestant.steps.append(contestant.ask(case.task, case.count, watch=turn == 0))
        title = f"{case.model}, a {case.task} of {case.tokens:,}"
        return [
            [
                title if name == case.contestants[0] else "",
                LABELS[name],
                f"{contestant.step():.3f}",
                f"{contestant.step() / field['ours-int4'].step():.2f}",
                f"{contestant.added_mib():,.0f}",
                f"{contestant.peak_resident_mib():,.0f}",
            ]
            for name, contestant in field.items()
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in CASES if name != ONLY_ON_REQUEST]
    parser.add_argument("cases", nargs="*", default=usual, metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--exports", type=Path, help="keep and reuse exports here; by default they are deleted")
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.cases:
            rows += rows_of(CASES[name], prepared(CASES[name], args.exports or Path(scratch)))
    headers = ["Model, tokens", "", "Time, s", "Over int4's", "Private memory, MiB", "Peak resident, MiB"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
