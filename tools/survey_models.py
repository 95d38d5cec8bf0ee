"""Trains a tiny random model of each type that transformers has, and compares it with eager PEFT.

    python tools/survey_models.py                  All types, which also rewrites the lists in docs/reference/models.md
    python tools/survey_models.py qwen3_5 olmoe    Only those

It fails if a type gives other values than PEFT, or is refused slowly or in words that are not plain.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import enum
import functools
import itertools
import multiprocessing
import re
import sys
import tempfile
import textwrap
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import peft
import tiny_models
import torch
import transformers
from torch import Tensor, nn

import executorch_go

PAGE = Path(__file__).parent.parent / "docs/reference/models.md"
_GENERATED = "<!-- tools/survey_models.py writes the rest of this page. -->\n"
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3
# The lengths of the rows of each batch, and the side of their padding.
BATCHES = [((2,), "right"), ((160, 65, 3), "right"), ((70, 9), "left")]
_MOST_SECONDS = 30
_MOST_REFUSAL_LENGTH = 400
_QUOTES_AN_EXCEPTION = re.compile(r"\w+(Error|Exception)\b")
_GENERALIZATIONS = {
    r"its module '[^']*'": "a module",
    r"of type '[^']*'": "of another kind",
    r"changes '[^']*'": "changes a weight",
    r" such as '[^']*'|, for a batch of \d+ x \d+ tokens,": "",
    r"for a batch of .* than for one of \d+ x \d+": "for some shapes",
}

Batch = dict[str, Tensor]
Targets = str | list[str]
_TARGETS: list[Targets] = ["all-linear", ["in_proj"], ["q_proj", "v_proj"]]


class Verdict(enum.Enum):
    RIGHT = "right"
    # from_pretrained is right, but warns that it runs in eager PyTorch.
    EAGER = "eager"
    REFUSED = "refused"
    # transformers or PEFT themselves cannot run the tiny model.
    UNTRIED = "untried"
    WRONG = "WRONG"


@dataclasses.dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class Row:
    model_type: str
    exported: Finding
    planned: Finding


def batch_of(lengths: Sequence[int], side: str = "right") -> Batch:
    ids = torch.randint(20, 90, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(sum(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    # A row's first token would be predicted from padding.
    labels = ids.where(mask & (mask.cumsum(1) > 1), -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def adapter_of(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def peft_twin(model_type: str, base: Path, lora: peft.LoraConfig, **options: Any) -> peft.PeftModel:
    """In eval mode, and with random LoRA, since with PEFT's first values half the gradients are 0."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    twin = peft.get_peft_model(tiny_models.auto_class(model_type).from_pretrained(base, **options), lora).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in adapter_of(twin).values():
        parameter.detach().normal_(std=0.05, generator=generator)
    return twin


def take_adapter(model: nn.Module, twin: nn.Module) -> None:
    theirs = adapter_of(twin)
    for name, parameter in adapter_of(model).items():
        parameter.detach().copy_(theirs[name])


def step(model: nn.Module, loss_of: Callable[[], Tensor]) -> tuple[float, dict[str, Tensor]]:
    """The loss, and the gradients that are not 0."""
    model.zero_grad()
    loss = loss_of()
    loss.backward()
    gradients = {name: each.grad for name, each in adapter_of(model).items() if each.grad is not None}
    return loss.item(), {name: each.clone() for name, each in gradients.items() if each.any()}


def errors(ours: tuple[float, dict[str, Tensor]], theirs: tuple[float, dict[str, Tensor]]) -> tuple[float, float]:
    """Of the loss, and of the gradient as a share of its norm."""
    (loss, gradients), (right_loss, right) = ours, theirs
    zero = torch.zeros(())
    differences = [gradients.get(name, zero) - right.get(name, zero) for name in gradients | right]
    return abs(loss - right_loss), float(nn.utils.get_total_norm(differences) / nn.utils.get_total_norm(right.values()))


def next_token_loss(model: nn.Module, batch: Batch) -> Tensor:
    """An export's. Some models do not shift their labels themselves."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), batch["labels"][:, 1:].flatten())


def own_loss(model: nn.Module, batch: Batch) -> Tensor:
    loss: Tensor = model(**batch, use_cache=False).loss
    return loss


@dataclasses.dataclass(frozen=True)
class _Trial:
    base: Path
    targets: Targets
    twin: peft.PeftModel
    # Those on which PEFT itself has a gradient.
    batches: list[Batch]

    def compare(self, model: nn.Module, their_loss: Callable[[nn.Module, Batch], Tensor]) -> Finding:
        take_adapter(model, self.twin)
        for batch in self.batches:
            loss, gradient = errors(
                step(model, functools.partial(own_loss, model, batch)),
                step(self.twin, functools.partial(their_loss, self.twin, batch)),
            )
            if not (loss <= LOSS_TOLERANCE and gradient <= GRADIENT_TOLERANCE):
                shape = list(batch["input_ids"].shape)
                return Finding(
                    Verdict.WRONG, f"for {shape}, the loss is off by {loss:.1e}, the gradient {gradient:.1e}"
                )
        return Finding(Verdict.RIGHT)

    def exported(self) -> Finding:
        run = self.base.with_name("run")
        executorch_go.export(self.base, run, target_modules=self.targets, progress=False)
        return self.compare(executorch_go.load(run), next_token_loss)

    def planned(self) -> Finding:
        """In training mode, where some models take other ways. The tiny ones have no dropout."""
        model = executorch_go.from_pretrained(self.base, _lora(self.targets)).train()
        self.twin.train()
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            finding = self.compare(model, own_loss)
        fallbacks = [str(each.message) for each in warned if str(each.message).startswith("executorch_go runs")]
        if finding.verdict is Verdict.RIGHT and fallbacks:
            return Finding(Verdict.EAGER, fallbacks[0].partition("because ")[2])
        return finding


def _lora(targets: Targets) -> peft.LoraConfig:
    return peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets)


def _trial_of(model_type: str, base: Path) -> _Trial:
    """With the first targets that PEFT can train. It refuses all-linear for Mamba, and breaks some routers with it."""
    for targets in _TARGETS:
        with contextlib.suppress(Exception):
            twin = peft_twin(model_type, base, _lora(targets))
            if batches := [each for each in itertools.starmap(batch_of, BATCHES) if _has_gradient(twin, each)]:
                return _Trial(base, targets, twin, batches)
    raise ValueError("PEFT has no gradient for it")


def _has_gradient(twin: nn.Module, batch: Batch) -> bool:
    try:
        _, gradients = step(twin, lambda: own_loss(twin, batch))
    except (IndexError, RuntimeError):
        return False
    return all(each.isfinite().all() for each in gradients.values())


def _judged(attempt: Callable[[], Finding], base: Path) -> Finding:
    start = time.monotonic()
    try:
        return attempt()
    except executorch_go.Error as failure:
        text, seconds = str(failure).replace(f" {str(base)!r}", ""), time.monotonic() - start
        is_plain = len(text) <= _MOST_REFUSAL_LENGTH and "\n" not in text and not _QUOTES_AN_EXCEPTION.search(text)
        if text.startswith("cannot ") and is_plain and seconds <= _MOST_SECONDS:
            return Finding(Verdict.REFUSED, text.partition(": ")[2])
        return Finding(Verdict.WRONG, f"refused after {seconds:.0f} s with: {text}")
    except Exception as failure:
        return Finding(Verdict.WRONG, repr(failure))


def survey(model_type: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        try:
            base = tiny_models.write(model_type, Path(folder, "base"))
            trial = _trial_of(model_type, base)
        except Exception as failure:
            untried = Finding(Verdict.UNTRIED, repr(failure)[:200])
            return Row(model_type, untried, untried)
        return Row(model_type, _judged(trial.exported, base), _judged(trial.planned, base))


def _quiet_worker() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def _names(rows: Sequence[Row]) -> str:
    return ", ".join(f"`{row.model_type}`" for row in rows)


def _without_names(reason: str) -> str:
    """So that types with one cause share a line."""
    for particular, general in _GENERALIZATIONS.items():
        reason = re.sub(particular, general, reason)
    return reason


def page_for(rows: Sequence[Row]) -> str:
    right = [row for row in rows if row.exported.verdict is Verdict.RIGHT]
    untried = [row for row in rows if row.exported.verdict is Verdict.UNTRIED]
    in_eager = [row for row in right if row.planned.verdict is not Verdict.RIGHT]
    refused: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row.exported.verdict is Verdict.REFUSED:
            otherwise = {Verdict.RIGHT: "Runs", Verdict.EAGER: "Runs in eager"}.get(row.planned.verdict, "Refuses")
            refused.setdefault((_without_names(row.exported.reason), otherwise), []).append(row)
    lines = [f"| {_names(same)} | {reason} | {otherwise} |" for (reason, otherwise), same in sorted(refused.items())]
    paragraphs = [
        f"Of the {len(rows)} types in transformers {transformers.__version__}, these {len(right)} follow PEFT:",
        _names(right),
        *([f"Of those, `from_pretrained` runs these partly in eager PyTorch: {_names(in_eager)}."] if in_eager else []),
        f"`export` refuses these {sum(map(len, refused.values()))}:",
    ]
    table = "\n".join(["| Types | Why | `from_pretrained` |", "| --- | --- | --- |", *lines])
    last = (
        f"These {len(untried)} were not tried, for lack of a tiny model that PEFT can train on text: {_names(untried)}."
    )
    wrapped = [textwrap.fill(each, 120, break_on_hyphens=False) for each in (*paragraphs, last)]
    return "\n\n".join([*wrapped[:-1], table, wrapped[-1]]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    types = parser.parse_args().types
    rows = []
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context, initializer=_quiet_worker) as pool:
        for row in pool.map(survey, types or tiny_models.types()):
            findings = (f"{each.verdict.value} {each.reason}".strip() for each in (row.exported, row.planned))
            print(row.model_type, *findings, sep=" | ", flush=True)
            rows.append(row)
    wrong = [row for row in rows if Verdict.WRONG in (row.exported.verdict, row.planned.verdict)]
    if wrong:
        sys.exit(f"Wrong: {_names(wrong)}")
    if not types:
        introduction = PAGE.read_text(encoding="utf-8").partition(_GENERATED)[0]
        PAGE.write_text(f"{introduction}{_GENERATED}\n{page_for(rows)}", encoding="utf-8")


if __name__ == "__main__":
    main()
