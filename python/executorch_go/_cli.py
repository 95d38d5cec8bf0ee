"""The `executorch-go` command."""

import argparse
import importlib.metadata
import json
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import executorch_go
from executorch_go import _help, _inspect, _quantize, _verify
from executorch_go._diff.command import diff
from executorch_go._diff.differences import Differences
from executorch_go._errors import Code, Error
from executorch_go._files.datamap import entries_of, open_map
from executorch_go._files.exports import export_at
from executorch_go._files.loaders import sources_of
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource, expanded
from executorch_go._files.store import progress_bar, save_file
from executorch_go._hf.export.command import export
from executorch_go._hf.options import DTYPES, MOST_ROWS, MOST_TOKENS
from executorch_go._hf.ship.command import ship
from executorch_go._hf.ship.request import USUAL_PROMPT
from executorch_go._hf.tuning import commands as tuning
from executorch_go._native import go
from executorch_go._report import Report
from executorch_go._text import quoted

_FORMATS = {".ptd": "ptd", ".safetensors": "safetensors"}
_OF_THE_CLI = ("command", "json", "all")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of a command's function. Those that were not given keep its defaults."""
    return {name: value for name, value in vars(args).items() if name not in _OF_THE_CLI and value is not None}


def _in_its_form(found: Differences | Report, args: argparse.Namespace) -> str:
    if args.json:
        return json.dumps(found, indent=2)
    return found.details() if args.all else repr(found)


def _run_inspect(args: argparse.Namespace) -> int:
    if args.plan:
        print(_inspect.plan_text(args.file, args.method), end="")
        return 0
    print(_in_its_form(_inspect.inspect(args.file), args))
    return 0


def _run_verify(args: argparse.Namespace) -> int:
    try:
        program = _verify.open_any(args.program, args.data)
    except Error as failure:
        print(failure)
        return 1
    on_executorch = args.runtime == "executorch"
    problems = _verify.problems_on_executorch(program) if on_executorch else _verify.problems_of(program)
    verdict = f"ok: {args.program!r} loads with {len(program.data)} data file(s)"
    if on_executorch:
        verdict += f", and ExecuTorch {importlib.metadata.version('executorch')} has its operators and backends"
    print("\n".join(problems) or verdict)
    return int(bool(problems))


def _run_diff(args: argparse.Namespace) -> int:
    with warnings.catch_warnings(record=True) as caught:
        found = diff(**_options(args), progress=sys.stderr.isatty())
    for warning in caught:
        print(f"executorch-go: {warning.message}", file=sys.stderr)
    if args.json or found:
        print(_in_its_form(found, args), flush=True)
    return int(bool(found))


def _require_only_executorchs_operators(path: str) -> None:
    """An export's data in one .ptd serves only to train it in ExecuTorch's runtime."""
    export = export_at(path)
    operators = Program(FileSource(export.program)).main_method().operators if export else {}
    if ours := sorted(name for name in operators if name.startswith("executorch_go::")):
        raise Error(
            f"ExecuTorch's runtime cannot train {path!r}, whose recurrence or experts need the operators "
            f"{quoted(ours)}. For its weights alone, convert to .safetensors",
            Code.NOT_SUPPORTED,
        )


def _run_convert(args: argparse.Namespace) -> int:
    for path in args.inputs if args.output.suffix.lower() == ".ptd" else ():
        _require_only_executorchs_operators(path)
    sources = sources_of(args.inputs)
    data = open_map(sources)
    entries, metadata = entries_of(data, sources), go.adapter_metadata(data)
    with progress_bar(sum(entry.range.size for entry in entries.values())) as advance:
        save_file(entries, args.output, _FORMATS[args.output.suffix.lower()], progress=advance, metadata=metadata)
    return 0


def _run_quantize(args: argparse.Namespace) -> int:
    print(_quantize.quantize(**_options(args)))
    return 0


def _run_ship(args: argparse.Namespace) -> int:
    given = _options(args)
    paths = [given.pop(name) for name in ("run", "adapter", "folder") if name in given]
    print(ship(*paths, **given))
    return 0


def _run_export(args: argparse.Namespace) -> int:
    given = _options(args)
    if args.target_modules:
        given["target_modules"] = " ".join(args.target_modules).replace(",", " ").split()
    export(**given)
    print(f"ok: executorch_go.load({args.folder!r}) gives the model")
    return 0


def _add_export_options(parser: argparse.ArgumentParser) -> None:
    usual = export.__kwdefaults__ or {}
    parser.add_argument("model", help="a name on the Hugging Face hub, or a checkpoint's folder")
    parser.add_argument("folder", help="the folder to write")
    parser.add_argument("--rank", type=int, help=f"LoRA's rank (default: {usual['rank']})")
    parser.add_argument("--alpha", type=float, help=f"LoRA's alpha (default: {usual['alpha']})")
    parser.add_argument(
        "--target-modules",
        nargs="+",
        metavar="NAME",
        help=f"the layers that get LoRA (default: {usual['target_modules']})",
    )
    parser.add_argument("--dropout", type=float, help=f"LoRA's dropout (default: {usual['dropout']})")
    parser.add_argument("--dtype", choices=DTYPES, help="what the model computes in (default: the checkpoint's)")
    parser.add_argument(
        "--max-length",
        type=int,
        help=f"the most tokens in a row (default: the model's limit, up to {MOST_TOKENS})",
    )
    parser.add_argument("--max-batch", type=int, help=f"the most rows in a batch (default: {MOST_ROWS})")
    parser.add_argument("--seed", type=int, help=f"for LoRA's first values (default: {usual['seed']})")
    parser.add_argument("-f", "--force", action="store_true", help="replace files that no export wrote")
    parser.add_argument("-q", "--quiet", dest="progress", action="store_false", help="show no progress")


def _add_quantize_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", help="a .pte, or an export's folder, which from then on loads with the result")
    parser.add_argument("data", nargs="*", help="its .ptd files, safetensors or checkpoint; an export knows its own")
    parser.add_argument("-o", "--output", help="the .ptd to write (default for an export: in its folder)")
    parser.add_argument("--bits", type=int, choices=_quantize.USUAL_GROUP_SIZES, default=4, help="(default: 4)")
    parser.add_argument(
        "--group-size",
        type=int,
        help="the columns that share a scale, or 0 for a whole row (default: 32 for 4 bits, and 0 for 8)",
    )
    parser.add_argument(
        "--algorithm",
        choices=_quantize.ALGORITHMS,
        default=_quantize.ALGORITHMS[0],
        help="how torchao would choose the scales (default: affine)",
    )
    parser.add_argument(
        "--keep",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY",
        help="keys to copy as they are: whole, by some of their dotted parts, or with wildcards",
    )
    parser.add_argument("-f", "--force", action="store_true", help="replace the output if it exists")
    parser.add_argument("-q", "--quiet", dest="progress", action="store_false", help="show no progress")


def _add_ship_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="export", help="the folder of the export, if one was trained")
    parser.add_argument("adapter", help="a PEFT folder; after an export, also a file that save wrote")
    parser.add_argument("folder", help="the folder to write, or one that has this export's program already")
    parser.add_argument("--bits", type=int, choices=[4, 8, 32], help="of the base's weights (default: as in training)")
    parser.add_argument("--max-length", type=int, help="the tokens that the KV cache holds (default: as in training)")
    parser.add_argument("--tokenizer", help="its folder (default: the adapter's if it has one, or the checkpoint's)")
    parser.add_argument(
        "--no-tokenizer", dest="tokenizer", action="store_const", const=False, help="for an app that has its own"
    )
    parser.add_argument("--other-base", action="store_true", help="take an adapter that was trained on another base")
    parser.add_argument("--single-file", action="store_true", help="also write one .pte with all weights, as for iOS")
    parser.add_argument("--prompt", default=USUAL_PROMPT, help="the text on which the result is checked")
    parser.add_argument("-f", "--force", action="store_true", help="replace another program, tokenizer or adapter")
    parser.add_argument("-q", "--quiet", dest="progress", action="store_false", help="show no progress")


def _add_diff_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", help="a program, an export's folder, a data file, a checkpoint or a PEFT folder")
    parser.add_argument("new", help="the same")
    for flag, whose in (("--data", "both programs"), ("--old-data", "the old one"), ("--new-data", "the new one")):
        parser.add_argument(flag, nargs="+", action="extend", metavar="FILE", help=f"data files of {whose}")
    parser.add_argument(
        "--inputs",
        metavar="FILE",
        help="run both programs on the tensors in this data file, whose keys are input.0, input.1... or their names",
    )
    parser.add_argument("--method", default="forward", help="the method to run (default: forward)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("-a", "--all", action="store_true", help="list every difference, and not just a summary")
    form.add_argument("--json", action="store_true", help="print data instead of sentences")


def _output_path(text: str) -> Path:
    if Path(text).suffix.lower() not in _FORMATS:
        raise argparse.ArgumentTypeError(f"{text!r} must end in .ptd or .safetensors")
    return Path(expanded(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_help.PROGRAM,
        usage="%(prog)s [-h] [--version] COMMAND ...",
        description=_help.overview(),
        epilog="`%(prog)s COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {executorch_go.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", prog=_help.PROGRAM, help=argparse.SUPPRESS)

    def command(name: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            description=_help.COMMANDS[name].summary,
            epilog=f"example:\n  {_help.example_of(name)}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        added.set_defaults(command=run)
        return added

    tuning.add_train_options(command("train", tuning.run_train))
    tuning.add_chat_options(command("chat", tuning.run_chat))
    tuning.add_merge_options(command("merge", tuning.run_merge))
    _add_export_options(command("export", _run_export))
    _add_quantize_options(command("quantize", _run_quantize))
    _add_ship_options(command("ship", _run_ship))

    inspect = command("inspect", _run_inspect)
    inspect.add_argument("file", help="a .pte, .bpte, .ptd or safetensors file, or a folder")
    form = inspect.add_mutually_exclusive_group()
    form.add_argument("-a", "--all", action="store_true", help="list every tensor and operator")
    form.add_argument("--json", action="store_true", help="print data instead of tables")
    form.add_argument("--plan", action="store_true", help="print the steps that a program's methods run")
    inspect.add_argument("--method", metavar="NAME", help="with --plan, print only this method")

    _add_diff_options(command("diff", _run_diff))

    verify = command("verify", _run_verify)
    verify.add_argument("program", help="a .pte or .bpte, or an export's folder")
    verify.add_argument("data", nargs="*", help="its .ptd files, safetensors or checkpoint")
    verify.add_argument(
        "--runtime",
        choices=["executorch_go", "executorch"],
        default="executorch_go",
        help="whose operators and formats to check against (default: executorch_go)",
    )

    convert = command("convert", _run_convert)
    convert.add_argument("inputs", nargs="+", metavar="input", help="a data file, a checkpoint or an export")
    convert.add_argument("output", type=_output_path, help="its ending chooses the format")
    convert.add_argument("-f", "--force", action="store_true", help="replace the output if it exists")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    if args.command is _run_inspect and args.method is not None and not args.plan:
        parser.error("--method needs --plan")
    # For diff, 1 means that the files differ.
    trouble = 2 if args.command is _run_diff else 1
    try:
        # `convert *.ptd` would otherwise write over the last file.
        if args.command is _run_convert and args.output.exists() and not args.force:
            raise Error(f"{str(args.output)!r} exists; pass --force to replace it")
        return int(args.command(args))
    except Error as failure:
        print(f"executorch-go: {failure}", file=sys.stderr)
        return trouble
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return trouble
    except Exception:
        # Python's own status for this would be 1.
        traceback.print_exc()
        return trouble
