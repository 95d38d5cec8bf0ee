"""Checks that a platform trains with fused kernels, as eager PEFT does, and within the least memory limit.

`prepare FOLDER` needs the extra `export`, and `check FOLDER` runs on the other platform with only torch.
"""

import re
import sys
import threading
import time
from pathlib import Path

import torch

import executorch_go

SIZES = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 2}


def step(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    """The loss, and then all gradients."""
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    gradients = [each.grad.flatten() for _, each in sorted(model.named_parameters()) if each.grad is not None]
    model.zero_grad()
    return torch.cat([loss.detach()[None], *gradients])


def prepare(folder: Path) -> None:
    import peft
    import transformers

    torch.manual_seed(0)
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, **SIZES))
    base.bfloat16().save_pretrained(folder / "base")
    model = executorch_go.load(executorch_go.export(folder / "base", folder / "run", dtype="float32", progress=False))
    for each in model.parameters():
        each.detach().normal_(std=0.05)
    model.save_peft(folder / "adapter")
    eager = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", is_trainable=True, dtype="float32")
    ids = torch.randint(1024, (1, 512))
    executorch_go.save_ptd({"ids": ids, "expected": step(eager, ids)}, folder / "eager.ptd")


def private_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def check(folder: Path) -> None:
    ids, expected = (torch.as_tensor(executorch_go.load_ptd(folder / "eager.ptd")[key]) for key in ("ids", "expected"))
    fused = executorch_go.inspect(folder / "run")["methods"][0]["plan"]["fused"]
    assert fused["attention"] == 2 * SIZES["num_hidden_layers"] and fused["tiles"] == 1, fused
    limit = 0
    try:
        step(executorch_go.load(folder / "run", memory_limit=1), ids)
    except executorch_go.Error as refusal:
        limit = int(re.findall(r"at least (\d+) bytes", str(refusal))[0])

    # An emulator's own memory grows with the code that has run.
    step(executorch_go.load(folder / "run"), ids[:, :70])
    samples = [private_bytes()]

    def watch() -> None:
        while True:
            samples.append(private_bytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    model = executorch_go.load(folder / "run", memory_limit=limit)
    model.load_adapter(folder / "adapter")
    results = step(model, ids)
    error, growth = (results[1:] - expected[1:]).norm() / expected[1:].norm(), max(samples) - samples[0]
    print(f"The gradients differ by {error:.0e}, and memory grew by {growth:,} of {limit:,} bytes")
    assert abs(results[0] - expected[0]) < 1e-4 and error < 1e-4 and growth <= limit


if __name__ == "__main__":
    {"prepare": prepare, "check": check}[sys.argv[1]](Path(sys.argv[2]))
