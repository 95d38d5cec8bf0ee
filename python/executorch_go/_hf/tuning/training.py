"""`executorch-go train`."""

import argparse
import functools
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import peft
import transformers

from executorch_go._errors import Error
from executorch_go._files.drafts import Draft
from executorch_go._files.peft_folders import ADAPTER_CONFIG
from executorch_go._hf.models import architecture
from executorch_go._hf.models.checkpoint import Checkpoint
from executorch_go._hf.planned import saving
from executorch_go._hf.planned.command import from_pretrained
from executorch_go._hf.ship import limits
from executorch_go._hf.tuning import dataset, progress
from executorch_go._hf.tuning.examples import Example
from executorch_go._hf.tuning.output import Output, outdated_in
from executorch_go._hf.tuning.tokens import Encoder, load_tokenizer

_USUAL_LENGTH, _USUAL_EPOCHS, _FEWEST_STEPS = 2048, 3, 30
# The best rate for LoRA falls with about the root of the model's width. This is the one for SmolLM2-135M's.
_RATE, _AT_WIDTH = 1e-3, 576
_WARMUP_SHARE = 0.05
_SECONDS_BETWEEN_CHECKPOINTS = 60
_PLOT = "loss.png"

say = functools.partial(print, flush=True)


def train(args: argparse.Namespace, examples: list[Example], held_out: list[Example] | None, output: Output) -> None:
    checkpoint = Checkpoint.find(args.model)
    # The adapter must find its base from any folder, and after the hub has a newer one.
    name = checkpoint.name if checkpoint.is_from_hub else os.path.abspath(checkpoint.folder)
    revision = Path(checkpoint.folder).name if checkpoint.is_from_hub else None
    tokenizer = load_tokenizer(name, revision)
    encoder = Encoder(tokenizer)
    # Before any download of weights.
    encoder.encode(examples[0])

    transformers.set_seed(args.seed)
    model = from_pretrained(
        name,
        _lora(args, revision),
        dtype=args.dtype,
        bits=args.bits,
        memory_limit=args.memory_limit,
        precision=args.precision,
    )
    _require_targets(model, args.target_modules)
    data = dataset.prepare(examples, held_out, encoder, _max_length(model, args.max_length))
    _require_known_tokens(model, data)
    say(f"An example, with what counts in [[double brackets]]:\n\n{dataset.marked(data.train[0], tokenizer)}\n")
    say("\n".join(data.notes))

    arguments = _arguments(args, model, data, output)
    settings = _settings(args, arguments, model, data)
    with output.claimed():
        resumed = output.to_resume(settings)
        bar = progress.Bar(shown=args.progress)
        trainer = transformers.Trainer(model, arguments, dataset.collate, data.train, data.judged(), callbacks=[bar])
        trainer.remove_callback(transformers.PrinterCallback)
        kind = "Held-out loss" if data.held_out else "Loss on the training examples"
        before = resumed.first_loss if resumed else trainer.evaluate()["eval_loss"]
        say(f"{kind} before: {before:.4f}")
        if notice := not resumed and limits.notice_for(model.get_base_model()):
            say(f"{notice} `chat` and `merge` will take the result.")
        say(
            f"Going on from step {resumed.step}."
            if resumed
            else f"Training at a learning rate of {arguments.learning_rate:.2g}."
        )

        keeper = _Checkpoints(lambda step: output.note_checkpoint(settings, step, before), by_time=not args.save_steps)
        trainer.add_callback(keeper)
        try:
            trainer.train(str(output.checkpoint_at(resumed.step)) if resumed else None)
        except KeyboardInterrupt:
            bar.close()
            print("Stopped. The same command goes on from the last checkpoint.", file=sys.stderr)
            raise
        finally:
            bar.close()
        after = trainer.evaluate()["eval_loss"]
        say(f"{kind} after: {after:.4f}")

        with Draft(output.path) as draft:
            model.save_pretrained(str(draft.path))
            tokenizer.save_pretrained(draft.path)
            progress.plot(trainer.state.log_history, (before, after) if data.held_out else None, draft.path / _PLOT)
            draft.publish(last=ADAPTER_CONFIG, remove=outdated_in(output.path, draft.path))
    output.drop_checkpoints()
    say(f"Wrote the adapter and {_PLOT} to {str(output.path)!r}. To try it: executorch-go chat {output.path}")


def _lora(args: argparse.Namespace, revision: str | None) -> peft.LoraConfig:
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=args.rank,
        lora_alpha=args.lora_alpha or 2 * args.rank,
        lora_dropout=args.lora_dropout,
        target_modules=args.target_modules,
        revision=revision,
    )


def _require_targets(model: peft.PeftModel, targets: str | list[str]) -> None:
    """PEFT passes over a misspelt one."""
    adapted = model.base_model.targeted_module_names
    # It drops those that it takes for the weights of experts.
    modules = model.peft_config["default"].target_modules
    for target in [] if isinstance(targets, str) else targets:
        if target in modules and not any(f".{name}".endswith(f".{target}") for name in adapted):
            raise Error(f"the model has no layer {target!r} for --target-modules")


def _max_length(model: peft.PeftModel, asked: int | None) -> int:
    most = architecture.longest_row(model.get_base_model())
    if asked and asked > most:
        raise Error(f"the model takes up to {most} tokens, so --max-length cannot be {asked}")
    return asked or min(most, _USUAL_LENGTH)


def _require_known_tokens(model: peft.PeftModel, data: dataset.Dataset) -> None:
    words = len(model.get_input_embeddings().weight)
    highest = max(tokens.ids.max() for tokens in data.train + data.held_out)
    if highest >= words:
        raise Error(f"the tokenizer gives the token {highest}, and the model has only {words}")


def _arguments(
    args: argparse.Namespace, model: peft.PeftModel, data: dataset.Dataset, output: Output
) -> transformers.TrainingArguments:
    batches = math.ceil(len(data.train) / args.per_device_train_batch_size)
    steps_per_epoch = math.ceil(batches / args.gradient_accumulation_steps)
    steps = math.ceil((args.num_train_epochs or _USUAL_EPOCHS) * steps_per_epoch)
    steps = args.max_steps or (steps if args.num_train_epochs else max(steps, _FEWEST_STEPS))
    width = model.config.get_text_config().hidden_size
    return transformers.TrainingArguments(
        str(output.checkpoints),
        use_cpu=True,
        seed=args.seed,
        max_steps=steps,
        per_device_train_batch_size=args.per_device_train_batch_size,
        per_device_eval_batch_size=args.per_device_train_batch_size,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
        learning_rate=args.learning_rate or _RATE * min(1, math.sqrt(_AT_WIDTH / width)),
        warmup_steps=int(steps * _WARMUP_SHARE),
        save_strategy="steps" if args.save_steps else "no",
        save_steps=args.save_steps or 1,
        logging_steps=1,
        logging_nan_inf_filter=False,
        include_num_input_tokens_seen="non_padding",
        prediction_loss_only=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )


def _settings(
    args: argparse.Namespace, arguments: transformers.TrainingArguments, model: peft.PeftModel, data: dataset.Dataset
) -> dict[str, Any]:
    """By the names under which a difference is reported. The length shows in the data."""
    lora = model.peft_config["default"]
    return {
        "--bits": args.bits,
        "base weights": msgspec.to_builtins(saving.base_of(model).digests),
        "data, or another --max-length or tokenizer": data.digest(),
        "--dtype": str(model.dtype).removeprefix("torch."),
        "--precision": args.precision,
        "--rank": lora.r,
        "--lora-alpha": lora.lora_alpha,
        "--lora-dropout": lora.lora_dropout,
        "--target-modules": args.target_modules,
        "--per-device-train-batch-size": arguments.per_device_train_batch_size,
        "--gradient-accumulation-steps": arguments.gradient_accumulation_steps,
        "--max-steps": arguments.max_steps,
        "--learning-rate": arguments.learning_rate,
        "--seed": arguments.seed,
    }


class _Checkpoints(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, note: Callable[[int], None], *, by_time: bool) -> None:
        self._note = note
        self._by_time = by_time
        self._last = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self._by_time and time.monotonic() - self._last > _SECONDS_BETWEEN_CHECKPOINTS
        # Trainer would run one step too many after one at the end.
        control.should_save &= state.global_step < state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._note(state.global_step)
        self._last = time.monotonic()
