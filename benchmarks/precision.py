"""What precision="int8" does to a gradient and to a fine-tune, on the prose of Python's own help topics."""

import argparse
import pydoc_data.topics
import tempfile
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import executorch_go

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
LORA = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
TOKENS, HELD_OUT = 192, 12


def gradient_of(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """With LoRA's first values, half of it would be 0."""
    trained = [each for each in model.parameters() if each.requires_grad]
    set_seed(0)
    for each in trained:
        each.detach().normal_(std=0.003 if each.shape[1] == LORA.r else 0.02)
    model(input_ids=ids, labels=ids).loss.backward()
    return torch.cat([each.grad.flatten() for each in trained]).double()


def cosines(name: str) -> None:
    ids = AutoTokenizer.from_pretrained(name)(pydoc_data.topics.topics["exceptions"], return_tensors="pt").input_ids
    exact = gradient_of(
        get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), LORA), ids[:, :TOKENS]
    )
    for precision in (None, "int8"):
        found = gradient_of(executorch_go.from_pretrained(name, LORA, precision=precision), ids[:, :TOKENS])
        print(f"{name}, precision={precision}: a cosine of {torch.cosine_similarity(found, exact, 0):.4f}")


def fine_tune(name: str, steps: int) -> None:
    """Topics repeat each other's paragraphs, so each is taken once."""
    paragraphs = dict.fromkeys("\n\n".join(pydoc_data.topics.topics.values()).split("\n\n"))
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)("\n\n".join(paragraphs), verbose=False).input_ids)
    rows = ids[: len(ids) // TOKENS * TOKENS].view(-1, TOKENS)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows[order]]
    for precision in (None, "int8"):
        set_seed(0)
        model = executorch_go.from_pretrained(name, LORA, precision=precision)
        with tempfile.TemporaryDirectory() as scratch:
            settings = {"max_steps": steps, "learning_rate": 5e-4, "per_device_train_batch_size": 1}
            arguments = TrainingArguments(scratch, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings)
            trainer = Trainer(model, arguments, train_dataset=data[HELD_OUT:])
            trainer.train()
            # Both are judged in the usual arithmetic, as they would be used.
            model.save_pretrained(scratch)
            judged, held_out = executorch_go.from_pretrained(scratch).eval(), rows[order[:HELD_OUT]]
        with torch.no_grad():
            after = judged(input_ids=held_out, labels=held_out).loss
            with judged.disable_adapter():
                before = judged(input_ids=held_out, labels=held_out).loss
        print(f"{name}, precision={precision}: a held-out loss of {before:.4f} before and {after:.4f} after")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="of the fine-tune, or 0 for none")
    args = parser.parse_args()
    for name in MODELS:
        cosines(name)
    if args.steps:
        fine_tune(MODELS[0], args.steps)


if __name__ == "__main__":
    main()
