"""One side of resident.py. It takes its name, an export's folder, the number of tokens and a memory limit."""

import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from turns import Tasks, serve

from executorch_go import load
from executorch_go._engine.memory.budget import Budget


def main() -> None:
    way, run, tokens, limit = sys.argv[1:]
    if way == "kept":
        mock.patch.object(Budget, "should_release", return_value=False).start()
    torch.manual_seed(0)
    ids = torch.randint(3, 32_000, (1, int(tokens)))

    def start() -> Tasks:
        model = load(run, memory_limit=int(limit) or None)
        # With LoRA's first values, half the gradients would be 0.
        for parameter in model.parameters():
            parameter.detach().normal_(std=0.01)

        def step() -> None:
            model.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()

        def save_gradients() -> None:
            gradients = {key: each.grad for key, each in model.named_parameters() if each.grad is not None}
            save_file(gradients, Path(run).with_name(f"{way}.safetensors"))

        return {"step": step, "save": save_gradients}

    serve(start)


if __name__ == "__main__":
    main()
