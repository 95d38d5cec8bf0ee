"""Measures all the memory of a training step under a limit, against one that keeps its weights resident."""

import argparse
import contextlib
import dataclasses
import os
import shutil
import tempfile
from pathlib import Path

import torch
from lengths import checkpoint_of, gradient_of
from tabulate import tabulate
from turns import Contestant

import executorch_go

LONGEST = 10_240


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    tokens: int
    limit_mib: int
    is_packed: bool = False
    # With none, the first step is the one that is timed, and includes loading.
    rounds: int = 0
    # "cold" is "released" with the files out of the page cache.
    ways: tuple[str, ...] = ("kept", "released")


CASES = {
    "phi3x12": Case("phi3x12", 512, 900, rounds=2, ways=("kept", "released", "cold")),
    "short": Case("phi3x2", 1024, 0, ways=("kept",)),
    "long": Case("phi3x2", LONGEST, 0, ways=("kept",)),
    "phi3-int4": Case("phi3", 2048, 900, is_packed=True),
    "phi3": Case("phi3", 2048, 900),
}
# They take 10 GB of disk, and up to half an hour.
ONLY_ON_REQUEST = ("phi3-int4", "phi3")


def prepared(case: Case, exports: Path) -> Path:
    run = exports / f"{case.model}-long"
    if not run.exists():
        base = checkpoint_of(case.model, exports)
        executorch_go.export(base, run, max_length=LONGEST)
    if not case.is_packed:
        return run
    packed = run.with_name(f"{run.name}-int4")
    if not packed.exists():
        executorch_go.quantize(shutil.copytree(run, packed))
    return packed


def base_of(case: Case, run: Path) -> list[Path]:
    return [*run.glob("*.ptd")] if case.is_packed else [*(run.parent / case.model).glob("*.safetensors")]


def read_through(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
            shutil.copyfileobj(file, nowhere)


def drop_from_cache(paths: list[Path]) -> None:
    """Linux keeps the pages that any process has mapped."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(case: Case, run: Path, way: str, stack: contextlib.ExitStack) -> Contestant:
    contestant = Contestant("resident_contestant.py", way, run, case.tokens, case.limit_mib * 2**20)
    if not case.rounds:
        contestant.steps.append(contestant.first)
    return stack.enter_context(contextlib.closing(contestant))


def rows_of(case: Case, run: Path) -> list[list[str]]:
    figures: dict[str, tuple[float, float, float]] = {}
    for ways in ([way for way in case.ways if way != "cold"], [way for way in case.ways if way == "cold"]):
        read_through(base_of(case, run))
        with contextlib.ExitStack() as stack:
            field = {way: start(case, run, way, stack) for way in ways}
            for _ in range(case.rounds):
                for way, contestant in field.items():
                    if way == "cold":
                        drop_from_cache(base_of(case, run))
                    contestant.steps.append(contestant.ask("step"))
            for way, contestant in field.items():
                figures[way] = contestant.step(), contestant.added_mib(), contestant.peak_resident_mib()
                contestant.ask("save")

    title = f"{case.model}, {'4 bits' if case.is_packed else 'bfloat16'}, {case.tokens:,}"
    kept = gradient_of(run.parent, "kept")
    return [
        [
            title,
            f"{case.limit_mib}" if case.limit_mib else "none",
            way,
            f"{seconds:.1f}",
            f"{private:,.0f}",
            f"{resident:,.0f}",
            "" if way == "kept" else "the same" if torch.equal(gradient_of(run.parent, way), kept) else "DIFFERENT",
        ]
        for way, (seconds, private, resident) in figures.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in CASES if name not in ONLY_ON_REQUEST]
    parser.add_argument("cases", nargs="*", default=usual, metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--exports", type=Path, help="keep and reuse exports here; by default they are deleted")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.cases:
            rows += rows_of(CASES[name], prepared(CASES[name], args.exports or Path(scratch)))
    headers = ["Model, base, tokens", "Limit, MiB", "Weights", "Step, s", "Private, MiB", "Peak resident, MiB"]
    print(tabulate(rows, [*headers, "Gradients"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
