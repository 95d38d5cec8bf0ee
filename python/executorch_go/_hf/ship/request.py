"""What `ship` is asked for, and what it answers."""

import dataclasses
from pathlib import Path
from typing import Literal

from executorch_go._files.exports import ExportFolder
from executorch_go._files.source import StrPath
from executorch_go._text import byte_count

USUAL_PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest to sleep."


@dataclasses.dataclass(frozen=True)
class Request:
    export: ExportFolder
    adapter: StrPath
    folder: StrPath
    bits: int | None
    max_length: int | None
    tokenizer: StrPath | Literal[False] | None
    single_file: bool
    prompt: str
    force: bool


@dataclasses.dataclass(frozen=True)
class Shipped:
    """What `ship` wrote, and how closely it matches the trained model. It prints as a short summary.

    Attributes:
        program: The `.pte` file for inference.
        base: The `.ptd` file with the frozen weights.
        adapter: The `.ptd` file with LoRA's weights.
        exported: False if the program and the base were there already, and were not written again.
        largest_difference: The largest absolute difference between a logit from ExecuTorch's runtime and the trained
            model's.
        relative_difference: The norm of the logits' difference, divided by the norm of the trained model's logits.
            Each position's mean is taken out first, since it changes no probability.
        agreeing_tokens: The number of positions at which both have the same likeliest next token.
        tokens: The number of positions that were compared.
        single_file: The `.pte` file that holds the program, the base and the adapter, or None if none was written.
    """

    program: Path
    base: Path
    adapter: Path
    exported: bool
    largest_difference: float
    relative_difference: float
    agreeing_tokens: int
    tokens: int
    single_file: Path | None = None

    def __str__(self) -> str:
        written = [self.program, self.base, self.adapter] if self.exported else [self.adapter]
        written += [self.single_file] if self.single_file else []
        lines = [f"wrote {str(path)!r} ({byte_count(path.stat().st_size)})" for path in written]
        lines.append(
            f"on ExecuTorch's runtime, the logits differ from the trained model's by {self.relative_difference:.2g} "
            f"of their norm and by {self.largest_difference:.2g} at most"
        )
        lines.append(f"the likeliest next token is the same at {self.agreeing_tokens} of {self.tokens} positions")
        return "\n".join(lines)
