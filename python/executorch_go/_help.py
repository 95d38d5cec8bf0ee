"""What `executorch-go --help` says of each command."""

from typing import NamedTuple

PROGRAM = "executorch-go"


class Command(NamedTuple):
    summary: str
    # Its arguments.
    example: str


JOBS = {
    "Fine-tune a model": {
        "train": Command(
            "fine-tune a model on a dataset, with LoRA", "HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl adapter/"
        ),
        "chat": Command("talk to a fine-tuned model", 'adapter/ --prompt "Where is Skerrow?"'),
        "merge": Command("merge an adapter into a plain Hugging Face folder", "adapter/ merged/"),
    },
    "Make files for ExecuTorch and devices": {
        "export": Command("turn a Hugging Face checkpoint into a trainable program", "checkpoint/ run/"),
        "quantize": Command("pack a program's frozen weights into 4 or 8 bits", "run/ --bits 4"),
        "ship": Command("write a trained model for ExecuTorch's LLM runner", "adapter/ device/"),
        "convert": Command("convert, merge or expand data files", "base.ptd adapter.ptd all.safetensors"),
    },
    "Look into files": {
        "inspect": Command("describe a program, a data file, a checkpoint or an export", "run/"),
        "diff": Command("say what differs, and exit with 0, 1 or 2 as diff(1) does", "old/ new/"),
        "verify": Command("exit with 0 if a program loads with its data, else with 1", "model.pte base.ptd"),
    },
}
COMMANDS = {name: command for commands in JOBS.values() for name, command in commands.items()}


def example_of(name: str) -> str:
    return f"{PROGRAM} {name} {COMMANDS[name].example}"


def overview() -> str:
    lines = ["Fine-tune language models, and make, inspect and convert ExecuTorch files."]
    for job, commands in JOBS.items():
        lines += ["", f"{job}:"]
        for name, command in commands.items():
            lines += [f"  {name:10}{command.summary}", f"    $ {example_of(name)}"]
    return "\n".join(lines)
