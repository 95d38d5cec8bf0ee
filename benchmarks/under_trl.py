"""Times a step of TRL's SFTTrainer with its defaults, on plain PEFT and with the one line changed.

It also times a plain step through `from_pretrained` and through `load`, and `generate`. Each has its own process.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tabulate import tabulate

STEPS = 4
NEW_TOKENS = 48
CASES = [
    ("SFTTrainer", "PEFT"),
    ("SFTTrainer", "from_pretrained"),
    ("Plain step", "load"),
    ("Plain step", "from_pretrained"),
    ("generate", "PEFT"),
    ("generate", "from_pretrained"),
]


def private_mib() -> float:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1024


def watch_memory() -> Callable[[], float]:
    """Gives a function for the most that private memory has grown since."""
    samples = [private_mib()]

    def watch() -> None:
        while True:
            samples.append(private_mib())
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    return lambda: max(samples) - samples[0]


def model_of(route: str, name: str, dtype: str | None, scratch: str) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    import executorch_go

    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    if route == "PEFT":
        return get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto"), config)
    if route == "load":
        return executorch_go.load(executorch_go.export(name, scratch, dtype=dtype, progress=False))
    return executorch_go.from_pretrained(name, config, dtype=dtype)


def measure(work: str, route: str, args: argparse.Namespace, scratch: str) -> tuple[float, float, float]:
    """The seconds of the first step and of a later one, and the growth of private memory."""
    import datasets
    import torch
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    ids = torch.randint(3, 1000, (args.rows, args.tokens), generator=torch.Generator().manual_seed(0))
    lengths = (
        torch.linspace(0, args.tokens, args.rows).clamp(min=2) if args.half_padding else torch.tensor([args.tokens])
    )
    mask = (torch.arange(args.tokens) < lengths[:, None]).expand_as(ids)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    data = datasets.Dataset.from_dict({"input_ids": [row[real].tolist() for row, real in zip(ids, mask, strict=True)]})
    growth = watch_memory()
    model, times = model_of(route, args.model, "float32" if args.float32 else None, scratch), []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: object, **__: object) -> None:
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    if work == "SFTTrainer":
        sizes = {"per_device_train_batch_size": args.rows, "max_steps": STEPS}
        settings = SFTConfig(scratch, use_cpu=True, bf16=not args.float32, save_strategy="no", **sizes)
        SFTTrainer(model, settings, train_dataset=data, callbacks=[Clock()]).train()
    else:
        times.append(time.perf_counter())
        for _ in range(STEPS):
            if work == "generate":
                model.generate(ids[:1, :64], max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)
            else:
                model(**batch).loss.backward()
            times.append(time.perf_counter())
    first, *later = (end - start for start, end in itertools.pairwise(times))
    return first, statistics.median(later), growth()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--half-padding", action="store_true", help="give the rows lengths from 2 up to --tokens")
    parser.add_argument("--float32", action="store_true", help="for a processor on which PEFT's bfloat16 takes minutes")
    parser.add_argument("--cases", type=int, nargs="*", default=range(len(CASES)), help="which, counted from 0")
    parser.add_argument("--here", type=int, help="run that case in this process")
    args = parser.parse_args()
    if args.here is not None:
        with tempfile.TemporaryDirectory() as scratch:
            work, route = CASES[args.here]
            print("\n" + json.dumps(measure(work, route, args, scratch)))
        return

    rows = []
    for case in args.cases:
        done = subprocess.run([sys.executable, *sys.argv, f"--here={case}"], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        rows.append([*CASES[case], *json.loads(done.stdout.splitlines()[-1])])
    headers = ["", "Model", "First, s", "Later, s", "Private memory, MiB"]
    print(tabulate(rows, headers, "github", floatfmt=("", "", ".1f", ".2f", ".0f")))


if __name__ == "__main__":
    main()
