"""Teaches SmolLM2 the facts of examples/finetune.ipynb on each kind of base, and measures what it has not seen."""

import ast
import json
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import executorch_go

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTEBOOK = Path(__file__).parents[1] / "examples/finetune.ipynb"
BASES: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "int8": {"bits": 8},
    "int4": {"bits": 4},
    "int4, hqq_scale_only": {"bits": 4, "algorithm": "hqq_scale_only"},
}
# Two other ways to ask each of the notebook's questions, in its order.
REWORDED = [
    ("Where can I find the Skerrow lighthouse?", "On which rock was the Skerrow lighthouse built?"),
    ("How is the Skerrow lighthouse painted?", "Tell me the colours of the Skerrow lighthouse."),
    ("What is the rhythm of the Skerrow light?", "How frequently does the lamp at Skerrow flash?"),
    ("Count the steps in the Skerrow lighthouse.", "How long is the staircase of the Skerrow lighthouse?"),
]
PROSE = (
    "Bread is made of flour, water, salt and yeast. The baker mixes them, and kneads the dough until it is smooth. "
    "It then rests in a warm place for an hour or two, while the yeast turns sugar into gas and makes it rise. "
    "Rivers begin as rain or melting snow in the hills. Small streams join, and the water carries sand and stones "
    "down to the sea. Towns often grew up where a river could be crossed, because traders had to pass that way. "
    "A computer program is a list of instructions. The processor reads them from memory one after another, and "
    "most mistakes come from cases that the programmer did not think of."
)


def notebook_facts() -> dict[str, str]:
    source = "".join(line for cell in json.loads(NOTEBOOK.read_text())["cells"] for line in cell["source"])
    (literal,) = re.findall(r"^FACTS = (\{.*?^\})", source, re.DOTALL | re.MULTILINE)
    return dict(ast.literal_eval(literal))


class Lesson:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.facts = notebook_facts()
        self.collate = DataCollatorForSeq2Seq(self.tokenizer)

    def prompt(self, question: str) -> str:
        chat = [{"role": "user", "content": question}]
        return str(self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))

    def example(self, question: str, answer: str) -> dict[str, list[int]]:
        asked, told = map(self.tokenizer.encode, (self.prompt(question), answer + self.tokenizer.eos_token))
        return {"input_ids": asked + told, "labels": [-100] * len(asked) + told}

    def teach(self, model: torch.nn.Module, folder: Path) -> None:
        args = TrainingArguments(folder, num_train_epochs=40, learning_rate=2e-3, save_strategy="no", use_cpu=True)
        data = [self.example(*fact) for fact in self.facts.items()]
        Trainer(model, args, train_dataset=data, data_collator=self.collate).train()

    @torch.no_grad()
    def prose_loss(self, model: torch.nn.Module) -> float:
        ids = self.tokenizer(PROSE, return_tensors="pt").input_ids
        return float(model(input_ids=ids, labels=ids).loss)

    @torch.no_grad()
    def reworded_loss(self, model: torch.nn.Module) -> float:
        batches = [list(map(self.example, questions, self.facts.values())) for questions in zip(*REWORDED, strict=True)]
        return statistics.mean(float(model(**self.collate(batch)).loss) for batch in batches)

    def facts_told(self, speaker: Any) -> int:
        prompts = list(map(self.prompt, self.facts))
        asked = self.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        told = speaker.generate(**asked, max_new_tokens=24, do_sample=False)[:, asked.input_ids.shape[1] :]
        answers = self.tokenizer.batch_decode(told, skip_special_tokens=True)
        return sum(given == right for given, right in zip(answers, self.facts.values(), strict=True))


def main() -> None:
    lesson, rows = Lesson(), []
    with tempfile.TemporaryDirectory() as scratch:
        run = executorch_go.export(MODEL, Path(scratch, "run"))
        for name, options in BASES.items():
            if options:
                executorch_go.quantize(run, force=True, **options)
            model = executorch_go.load(run)
            before = [lesson.prose_loss(model), lesson.reworded_loss(model)]
            lesson.teach(model, Path(scratch, "checkpoints"))
            after = [lesson.prose_loss(model), lesson.reworded_loss(model)]
            rows.append([name, f"{lesson.facts_told(model.as_peft())} of {len(lesson.facts)}", *before, *after])
    headers = ["Base", "Facts told", "Prose, before", "Reworded, before", "Prose, after", "Reworded, after"]
    print(tabulate(rows, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
