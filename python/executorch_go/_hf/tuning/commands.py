"""The options of `train`, `chat` and `merge`. Each checks what it can before the seconds that its imports take."""

import argparse
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from executorch_go._hf import extra
from executorch_go._hf.options import ALL_LINEAR, DTYPES


def _number(kind: type, least: float, most: float = 2**31, *, is_open: bool = False) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not least <= value < most or (is_open and value == least):
            upper = "" if most >= 2**31 else f" and under {most}"
            raise argparse.ArgumentTypeError(f"must be {'over' if is_open else 'at least'} {least}{upper}, not {text}")
        return value

    parse.__name__ = "whole number" if kind is int else "number"
    return parse


_COUNT, _POSITIVE = _number(int, 1), _number(float, 0, math.inf, is_open=True)


def add_train_options(parser: argparse.ArgumentParser) -> None:
    def option(*names: str, **details: Any) -> None:
        """Trainer's and PEFT's names have underscores."""
        added = parser.add_argument(*names, **details)
        others = ["--" + name[2:].replace("-", "_") for name in names if "-" in name[2:]]
        if others:
            details.update(dest=added.dest, help=argparse.SUPPRESS)
            parser.add_argument(*others, **details)

    parser.add_argument("model", help="a name on the Hugging Face hub, or a checkpoint's folder")
    parser.add_argument(
        "data", help="a JSONL, JSON, CSV, Parquet or text file, a folder of them, or a dataset on the hub"
    )
    parser.add_argument("output", help="the folder for the adapter")
    option("--max-steps", type=_COUNT, metavar="N", help="stop after that many steps, whatever the epochs")
    option("--num-train-epochs", type=_POSITIVE, metavar="N", help="(default: 3, and at least 30 steps)")
    option("--learning-rate", type=_POSITIVE, metavar="X", help="(default: 1e-3, and less for a wide model)")
    option("--per-device-train-batch-size", "--batch-size", type=_COUNT, default=4, metavar="N", help="(default: 4)")
    option("--gradient-accumulation-steps", type=_COUNT, default=1, metavar="N", help="batches in a step (default: 1)")
    option("--max-length", type=_number(int, 2), metavar="N", help="tokens in an example (default: up to 2048)")
    option("--rank", "--lora-r", "--r", type=_COUNT, default=16, metavar="N", help="LoRA's rank (default: 16)")
    option("--lora-alpha", "--alpha", type=_POSITIVE, metavar="X", help="(default: twice the rank)")
    option("--lora-dropout", "--dropout", type=_number(float, 0, 1), default=0.0, metavar="X", help="(default: 0)")
    option("--target-modules", nargs="+", default=[ALL_LINEAR], metavar="NAME", help=f"(default: {ALL_LINEAR})")
    option("--bits", type=int, choices=[4, 8], help="train on a base that is quantized to that many")
    option("--dtype", choices=DTYPES, help="what the model computes in (default: the checkpoint's)")
    option("--precision", choices=["int8"], help="multiply by the frozen weights in int8, which is faster")
    option("--memory-limit", metavar="SIZE", help="such as 2GiB (default: by the memory that is free)")
    option("--seed", type=_number(int, 0), default=42, metavar="N", help="(default: 42)")
    option("--save-steps", type=_COUNT, metavar="N", help="steps between checkpoints (default: one a minute)")
    parser.add_argument(
        "-f", "--force", action="store_true", help="replace a finished adapter, or another unfinished run"
    )
    parser.add_argument("-q", "--quiet", dest="progress", action="store_false", help="show no progress")


def _add_adapter_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", help="the folder that train wrote, or another of PEFT's")
    parser.add_argument("--base", metavar="MODEL", help="where its base is, if that has moved")
    parser.add_argument("--dtype", choices=DTYPES, help="(default: the checkpoint's)")


def add_chat_options(parser: argparse.ArgumentParser) -> None:
    _add_adapter_options(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="answer this one message, and end")
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")
    parser.add_argument("--no-adapter", action="store_true", help="answer with the base alone, for comparison")
    parser.add_argument("--max-new-tokens", type=_COUNT, default=512, metavar="N", help="(default: 512)")
    parser.add_argument("--temperature", type=_number(float, 0), metavar="X", help="(default: 0, the likeliest token)")


def add_merge_options(parser: argparse.ArgumentParser) -> None:
    _add_adapter_options(parser)
    parser.add_argument("folder", help="the folder to write")
    parser.add_argument("-f", "--force", action="store_true", help="write to a folder that has files")
    parser.add_argument("-q", "--quiet", dest="progress", action="store_false", help="show no progress")


@contextlib.contextmanager
def _importing(name: extra.Name) -> Iterator[None]:
    """transformers' own advice and bars are about calls that the user did not make."""
    with extra.importing(name):
        import transformers

        yield
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def run_train(args: argparse.Namespace) -> int:
    with extra.importing("train"):
        from executorch_go._hf.tuning import examples, records
        from executorch_go._hf.tuning.output import Output

    targets = sorted(set(" ".join(args.target_modules).replace(",", " ").split()))
    args.target_modules = ALL_LINEAR if targets == [ALL_LINEAR] else targets
    if args.memory_limit and args.memory_limit.isdecimal():
        args.memory_limit = int(args.memory_limit)
    output = Output(args.output, force=args.force)
    splits = records.read(args.data)
    train = list(map(examples.example_of, splits.train))
    held_out = None if splits.held_out is None else list(map(examples.example_of, splits.held_out))
    del splits
    with _importing("train"):
        from executorch_go._hf.tuning import training

    training.train(args, train, held_out, output)
    return 0


def run_chat(args: argparse.Namespace) -> int:
    with _importing("export"):
        from executorch_go._hf.tuning import chat

    chat.chat(args)
    return 0


def run_merge(args: argparse.Namespace) -> int:
    with _importing("export"):
        from executorch_go._hf.tuning import merging

    merging.merge(args)
    return 0
