"""Times a cold process up to its first gradient, ours and PEFT's, and then `export` alone at phi-3's widths."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

MAKE_CHECKPOINT = Path(__file__).parents[1] / "tools/make_checkpoint.py"
STEP = """
import torch
ids = torch.randint(3, 90, (1, 128))
model(input_ids=ids, labels=ids).loss.backward()
"""
OURS = """
import sys, executorch_go
model = executorch_go.load(executorch_go.export(sys.argv[1], sys.argv[2], progress=False))
"""
PEFT = """
import sys, peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
"""
RUNS = 3


def measure(*arguments: str | Path) -> tuple[float, float, float]:
    """Seconds, seconds of processor time, and peak resident MiB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, nargs="*", default=[3, 32], help="32 needs 7.6 GB of disk")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        run, scripts = Path(scratch, "run"), {"ours": OURS, "PEFT": PEFT}
        rounds = [
            {name: measure("-c", each + STEP, args.model, run) for name, each in scripts.items()} for _ in range(RUNS)
        ]
        rows = [(f"First gradient, {name}", *min(each[name] for each in rounds)) for name in scripts]
        for layers in args.layers:
            checkpoint = Path(scratch, str(layers))
            measure(MAKE_CHECKPOINT, checkpoint, f"--layers={layers}")
            rows.append(
                (f"Export of {layers} layers", *measure("-m", "executorch_go", "export", "-q", checkpoint, run))
            )
    print(tabulate(rows, ["", "Time, s", "Processor time, s", "Peak resident, MiB"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
