"""Teaches a tiny phi-3 eight facts with LoRA, and quizzes it before and after. It needs no download.

The model has random weights, and reads one character as one token. tools/make_demo.py exported it.
"""

import tempfile
from pathlib import Path

import torch
from tqdm import trange

import executorch_go

EXPORT = Path(__file__).parent / "tiny_phi3/run"
CAPITALS = {
    "Chile": "Santiago",
    "Egypt": "Cairo",
    "France": "Paris",
    "Ghana": "Accra",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Norway": "Oslo",
    "Peru": "Lima",
}
STEPS = 200


def batch(facts: list[tuple[str, str]]) -> dict[str, torch.Tensor]:
    """One row for each country and city. Only the city counts towards the loss."""
    rows = [torch.tensor(list(f"{country}: {city}.".encode())) for country, city in facts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    for row, (country, _) in zip(labels, facts, strict=True):
        row[: len(f"{country}: ")] = -100
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": labels}


@torch.no_grad()
def quiz(model: torch.nn.Module, when: str) -> None:
    """The model's answer is the city that it finds likeliest."""
    answers = {}
    for country in CAPITALS:
        losses = {city: model(**batch([(country, city)])).loss.item() for city in CAPITALS.values()}
        answers[country] = min(losses, key=losses.__getitem__)
    right = sum(answers[country] == city for country, city in CAPITALS.items())
    print(f"{when}: {right} of {len(CAPITALS)} right")
    print(*(f"  {country}: {city}" for country, city in answers.items()), sep="\n")


def train(model: torch.nn.Module) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    facts = batch(list(CAPITALS.items()))
    losses = []
    for _ in (progress := trange(STEPS, unit="step")):
        loss = model(**facts).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")


def main() -> None:
    model = executorch_go.load(EXPORT)
    quiz(model, "before training")
    train(model)

    fresh = executorch_go.load(EXPORT)
    with tempfile.TemporaryDirectory() as adapter:
        model.save_peft(adapter)
        fresh.load_adapter(adapter)
    quiz(fresh, "with the saved adapter")


if __name__ == "__main__":
    main()
