"""Trains the LoRA weights of the tiny phi-3 joint graph that the repository ships."""

from pathlib import Path

import torch
from tqdm import trange

import executorch_go

EXPORT = Path(__file__).parents[1] / "tests/data/programs/phi3_lora_split"


def main() -> None:
    model = executorch_go.load(EXPORT / "model.pte", [EXPORT / "base.ptd", EXPORT / "adapter.ptd"])
    print(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    tokens = torch.arange(10, 110, 10).reshape(1, 10)
    losses = []
    for _ in (progress := trange(300, unit="step")):
        loss = model(tokens, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
