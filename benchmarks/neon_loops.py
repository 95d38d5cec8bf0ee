"""Estimates with llvm-mca how busy the inner loops of the NEON routines keep a core's vector pipes."""

import re
import subprocess
from pathlib import Path

from tabulate import tabulate

ASSEMBLY = Path(__file__).parents[1] / "internal/kernels/vector/routines_arm64.s"
CORES = ("neoverse-n1", "neoverse-v2", "apple-m1")
ITERATIONS = 200
# A routine, the label of its inner loop, and the instruction that does its work.
LOOPS = [
    ("gemm_Floats_5_3_NEON", "step", "fmla"),
    ("gemm_IntegerQuads_5_3_DotProd", "step", "sdot"),
    ("gemm_IntegerOctets_5_3_I8MM", "step", "smmla"),
    ("floats_Float32_dot_4_NEON", "step", "fmla"),
    ("floats_BFloat16_dot_4_NEON", "step", "fmla"),
    ("floats_BFloat16_axpy_4_NEON", "step", "fmla"),
    ("floats_BFloat16_dot_0_NEON", "step", "fmla"),
    ("floats_BFloat16_int4_dot4_NEON", "leap", "fmla"),
    ("floats_BFloat16_int8_dot4_NEON", "block", "fmla"),
    ("unary_Exp_NEON", "vector", "fml"),
]


def loop_of(routine: str, label: str) -> list[str]:
    body = ASSEMBLY.read_text().partition(f"·{routine}(")[2].partition(f"\n{label}:\n")[2].partition(f" {label}\n")[0]
    return re.findall(r"// (.*)", body)


def cycles(instructions: list[str], core: str) -> float | None:
    """None if LLVM's model of the core lacks one of them."""
    options = ["-mtriple=aarch64", f"-mcpu={core}", "-mattr=+dotprod,+i8mm", f"-iterations={ITERATIONS}"]
    done = subprocess.run(["llvm-mca", *options], input="\n".join(instructions), capture_output=True, text=True)
    found = re.search(r"Total Cycles: +(\d+)", done.stdout)
    return int(found[1]) / ITERATIONS if found else None


def share(loop: list[str], mnemonic: str, core: str) -> str:
    """The time of its work alone, on registers that do not wait for each other, over the time of the loop."""
    work = [line for line in loop if line.startswith(mnemonic)]
    alone = [re.sub(r"v\d+", f"v{number}", re.sub(r"v\d+", "v31", work[0]), count=1) for number in range(30)]
    best, actual = cycles(alone, core), cycles(loop, core)
    return f"{best / len(alone) * len(work) / actual:.0%}" if best and actual else "no model"


if __name__ == "__main__":
    rows = [[name, *(share(loop_of(name, label), work, core) for core in CORES)] for name, label, work in LOOPS]
    print(tabulate(rows, ["Routine", *CORES], "github"))
