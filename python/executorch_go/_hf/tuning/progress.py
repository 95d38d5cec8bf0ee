"""Shows how a run is going, and draws its losses."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from matplotlib.figure import Figure
from tqdm import tqdm

from executorch_go import _progress
from executorch_go._errors import Error

_FORMAT = "step {n}/{total} {bar:20} {desc}{remaining} left"


class Bar(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, *, shown: bool) -> None:
        self._shown = shown
        self._bar: tqdm[Any] | None = None
        # The clock and the count of tokens after the first step, which also records the model.
        self._start = (0.0, 0)
        self._first_step = 1

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        seconds = _progress.seconds_between_draws()
        self._bar = tqdm(
            total=state.max_steps,
            initial=state.global_step,
            bar_format=_FORMAT,
            disable=not self._shown,
            mininterval=seconds,
            maxinterval=max(seconds, 10),
        )
        self._start = time.monotonic(), state.num_input_tokens_seen
        self._first_step = state.global_step + 1

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if self._bar is None or "loss" not in logs:
            return
        if not math.isfinite(logs["loss"] + logs.get("grad_norm", 0)):
            raise Error(f"the loss or its gradient is not finite at step {state.global_step}; lower --learning-rate")
        began, tokens = self._start
        rate = (state.num_input_tokens_seen - tokens) / max(time.monotonic() - began, 1e-6)
        self._bar.set_description_str(f"loss {logs['loss']:.3f}, {rate:.0f} tokens/s, ", refresh=False)
        self._bar.update(state.global_step - self._bar.n)
        if state.global_step == self._first_step:
            self._start = time.monotonic(), state.num_input_tokens_seen

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def plot(history: Sequence[dict[str, float]], held_out: tuple[float, float] | None, path: Path) -> None:
    steps, losses = zip(*((entry["step"], entry["loss"]) for entry in history if "loss" in entry), strict=True)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, losses, label="training")
    if held_out:
        axes.plot([0, steps[-1]], held_out, "o", label="held out")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(path, dpi=120)
