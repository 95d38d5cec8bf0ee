"""The most that this machine can multiply, and how much a training step must."""

import functools
import re
import subprocess
import timeit
from pathlib import Path

import torch
import transformers

SIDE = 2048


def _aten_rate(dtype: torch.dtype, side: int = SIDE) -> float:
    left, right = torch.ones(2, side, side, dtype=dtype)
    multiply = functools.partial(torch._int_mm if dtype == torch.int8 else torch.mm, left, right.t())
    return 2 * side**3 / min(timeit.repeat(multiply, number=1, repeat=5))


@functools.cache
def aten_is_fast_in(dtype: torch.dtype) -> bool:
    """Without instructions for a dtype, ATen takes minutes for what would take seconds."""
    return _aten_rate(dtype, 512) > _aten_rate(torch.float32, 512) / 2


@functools.cache
def rates() -> dict[str, float]:
    """Operations a second on all of torch's threads, by the best of our micro-kernels and ATen's large products."""
    command = ["go", "test", "./internal/kernels/vector", "-run=^$", "-bench=Peak", "-count=3"]
    report = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    best = {"float32": _aten_rate(torch.float32)}
    for name, rate in re.findall(r"Peak/([a-z]+\d+).*\s(\S+) operations/s", report):
        best[name] = max(best.get(name, 0), float(rate) * torch.get_num_threads())
    for name in ("bfloat16", "int8"):
        dtype = getattr(torch, name)
        best[name] = max(best.get(name, best["float32"]), _aten_rate(dtype) if aten_is_fast_in(dtype) else 0)
    return best


def least_seconds(checkpoint: str, tokens: int, dtype: str, *, is_int8: bool) -> float:
    """For the frozen products of both passes, and the six products of causal attention."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    weights = sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))
    attention = 6 * config.num_hidden_layers * config.hidden_size * tokens**2
    return float(4 * weights * tokens / rates()["int8" if is_int8 else dtype] + attention / rates()[dtype])
