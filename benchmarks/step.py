"""Times a LoRA step of SmolLM2-135M here and in PEFT, in one process. It runs on any system, a Mac included."""

import statistics
import time
from typing import Any

import peak
import torch
from peft import LoraConfig, get_peft_model
from tabulate import tabulate
from transformers import AutoModelForCausalLM

import executorch_go
from executorch_go._native import go

MODEL, TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 3


def main() -> None:
    lora, ids = LoraConfig(r=8, target_modules="all-linear"), torch.randint(3, 16_000, (1, TOKENS))
    models: dict[str, Any] = {}
    for dtype in ["float32", *["bfloat16"] * peak.aten_is_fast_in(torch.bfloat16)]:
        base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        models[f"PEFT, {dtype}"] = get_peft_model(base, lora, autocast_adapter_dtype=False)
    models["executorch_go, bfloat16"] = executorch_go.from_pretrained(MODEL, lora)
    models["executorch_go, int8"] = executorch_go.from_pretrained(MODEL, lora, precision="int8")

    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 + ROUNDS):
        for name, model in models.items():
            began = time.perf_counter()
            model(input_ids=ids, labels=ids).loss.backward()
            seconds[name].append(time.perf_counter() - began)
    print(f"{go.instruction_set()}, {torch.get_num_threads()} threads, {TOKENS} tokens")
    rows = [(name, statistics.median(times[1:])) for name, times in seconds.items()]
    print(tabulate(rows, ["", "Step, s"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
