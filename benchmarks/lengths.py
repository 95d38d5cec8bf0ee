"""Times a LoRA training step at real lengths, here and in PEFT on the model as transformers builds it."""

import argparse
import contextlib
import dataclasses
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import peak
import torch
from safetensors.torch import load_file
from tabulate import tabulate
from turns import Contestant

TOOLS = Path(__file__).parents[1] / "tools"
MIB = 2**20
LABELS = {
    "ours": "executorch_go",
    "ours-int8": 'executorch_go, `precision="int8"`',
    "ours-int4": "executorch_go, 4-bit base",
    "ours-int4-int8": "executorch_go, 4-bit base in int8",
    "ours-limited": "executorch_go, limited",
    "peft": "PEFT",
    "autocast": "PEFT under autocast",
    "adapters16": "PEFT, bfloat16 adapters",
    "compiled": "PEFT, compiled",
    "trl": "PEFT with TRL's head and checkpointing",
    "bitsandbytes": "PEFT, bitsandbytes' 4 bits",
    "checkpointing": "PEFT, checkpointing",
}
# These differ from "peft" only in 16 bits.
ONLY_IN_16_BITS = ("autocast", "adapters16")


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    dtype: str
    tokens: int
    contestants: tuple[str, ...] = ("peft", "ours")
    # That of "ours-limited".
    limit: int = 0
    # With none, the first step is the one that is timed, and includes loading.
    rounds: int = 3


RIVALS = (*ONLY_IN_16_BITS, "peft", "compiled", "trl", "bitsandbytes")
EVERYONE = (*RIVALS, "ours", "ours-int8", "ours-int4", "ours-int4-int8")
CASES = {
    "smol-bfloat16": Case("smol", "bfloat16", 1024, EVERYONE, rounds=2),
    "smol-float32": Case("smol", "float32", 1024),
    "phi3x2-bfloat16": Case("phi3x2", "bfloat16", 2048, EVERYONE[:-1], rounds=1),
    "phi3x2-float32": Case("phi3x2", "float32", 2048, rounds=1),
    "small": Case("small", "float32", 2048, rounds=7),
    "phi3": Case("phi3", "bfloat16", 2048, ("checkpointing", "ours-limited"), limit=1536 * MIB, rounds=0),
}
# It takes 8 GB of disk, and up to half an hour.
ONLY_ON_REQUEST = "phi3"


def checkpoint_of(model: str, exports: Path) -> str:
    if model == "smol":
        return "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = exports / model
    if folder.exists():
        pass
    elif model == "small":
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 8, "num_hidden_layers": 2}
        LlamaForCausalLM(LlamaConfig(vocab_size=16384, **sizes)).save_pretrained(folder)
    else:
        layers = model.partition("x")[2] or "32"
        subprocess.run([sys.executable, TOOLS / "make_checkpoint.py", folder, "--layers", layers], check=True)
    return str(folder)


def prepared(case: Case, exports: Path) -> Path:
    """A folder with an export, and an adapter for all to start from. Zeros in that would make half the gradients 0."""
    import executorch_go

    folder = exports / f"{case.model}-{case.dtype}"
    if not (folder / "run").exists():
        executorch_go.export(checkpoint_of(case.model, exports), folder / "run", dtype=case.dtype)
    if "ours-int4" in case.contestants and not (folder / "run-int4").exists():
        executorch_go.quantize(shutil.copytree(folder / "run", folder / "run-int4"))
    if not (folder / "adapter").exists():
        with executorch_go.load(folder / "run") as model:
            for parameter in model.parameters():
                parameter.detach().normal_(std=0.01)
            model.save_peft(folder / "adapter")
    return folder


def gradient_of(folder: Path, name: str) -> torch.Tensor:
    return torch.cat([gradient.flatten() for _, gradient in sorted(load_file(folder / f"{name}.safetensors").items())])


def rivals_dtype(case: Case) -> str:
    """Without instructions for bfloat16, PEFT is at its best in float32."""
    return case.dtype if peak.aten_is_fast_in(getattr(torch, case.dtype)) else "float32"


def run_case(case: Case, folder: Path) -> dict[str, Contestant]:
    field: dict[str, Contestant] = {}
    with contextlib.ExitStack() as stack:
        for name in case.contestants:
            dtype = case.dtype if name.startswith("ours") else rivals_dtype(case)
            if name in ONLY_IN_16_BITS and dtype == "float32":
                continue
            limit = case.limit if name == "ours-limited" else 0
            contestant = Contestant("lengths_contestant.py", name, folder, dtype, case.tokens, limit)
            field[name] = stack.enter_context(contextlib.closing(contestant))
            if name == "compiled":
                contestant.forget_peak()
            if case.rounds == 0:
                contestant.steps.append(contestant.first)
        for turn in range(case.rounds):
            for contestant in field.values():
                contestant.steps.append(contestant.ask("step", watch=turn == 0))
        for contestant in field.values():
            contestant.ask("save")
    return field


def rows_of(case: Case, checkpoint: str, field: dict[str, Contestant], folder: Path) -> list[list[str]]:
    """Each is set against the first."""
    names = list(field)
    expected = gradient_of(folder, names[0])
    title = f"{case.model}, {case.dtype}, {case.tokens:,}"
    rows = []
    for position, (name, contestant) in enumerate(field.items()):
        is_ours = name.startswith("ours")
        least = peak.least_seconds(checkpoint, case.tokens, case.dtype, is_int8=name.endswith("int8"))
        difference = (gradient_of(folder, name) - expected).norm() / expected.norm()
        rows.append(
            [
                "" if position else title,
                LABELS[name] + ("" if is_ours or rivals_dtype(case) == case.dtype else ", float32"),
                f"{contestant.step():.2f}",
                f"{field[names[0]].step() / contestant.step():.2f}",
                f"{least / contestant.step():.0%}" if is_ours else "",
                f"{contestant.added_mib():,.0f}",
                (folder / f"{name}.predicted").read_text() if is_ours else "",
                f"{difference:.0e}" if position else "",
            ]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in CASES if name != ONLY_ON_REQUEST]
    parser.add_argument("cases", nargs="*", default=usual, metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--exports", type=Path, help="keep and reuse exports here; by default they are deleted")
    args = parser.parse_args()
    # While nothing else runs.
    peak.rates()

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.cases:
            case = CASES[name]
            exports = args.exports or Path(scratch)
            folder = prepared(case, exports)
            rows += rows_of(case, checkpoint_of(case.model, exports), run_case(case, folder), folder)
    print("Peak, in G operations a second:", {name: round(rate / 1e9) for name, rate in peak.rates().items()})
    headers = ["Model, dtype, tokens", "", "Step, s", "Speed", "Share of peak", "Memory, MiB", "Predicted, MiB"]
    print(tabulate(rows, [*headers, "Gradients differ by"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
