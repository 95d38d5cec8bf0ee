"""A regression suite for the tiny phi-3 LoRA graph. `pytest --pte-regen` rewrites the golden files in test_phi3/."""

from pathlib import Path

import pytest
import torch

EXPORT = Path(__file__).parents[2] / "tests/data/programs/phi3_lora_split"


@pytest.mark.parametrize("ignored", [0, 4])
def test_loss_and_gradients(pte_regression, ignored):
    tokens = torch.arange(10, 110, 10).reshape(1, 10)
    labels = tokens.clone()
    labels[:, :ignored] = -100
    pte_regression.check(EXPORT / "model.pte", (tokens, labels), data=[EXPORT / "base.ptd", EXPORT / "adapter.ptd"])
