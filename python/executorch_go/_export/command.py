"""`export`. It checks what it can before the seconds that importing the exporter takes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from executorch_go._errors import Error
from executorch_go._export import destination, extra, options, screen
from executorch_go._export.checkpoint import Checkpoint
from executorch_go._files.source import StrPath

if TYPE_CHECKING:
    import torch


def export(
    model: StrPath,
    folder: StrPath,
    *,
    rank: int = 8,
    alpha: float = 16,
    target_modules: str | Sequence[str] = options.ALL_LINEAR,
    dropout: float = 0.0,
    dtype: "str | torch.dtype | None" = None,
    max_length: int | None = None,
    max_batch: int = 8,
    seed: int = 0,
    force: bool = False,
    progress: bool = True,
) -> Path:
    """Makes a folder for `load` of a causal language model, given by its hub name or folder. No weight is copied.

    `rank`, `alpha`, `target_modules` and `dropout` are LoRA's, as in PEFT, and `seed` chooses its first values.
    `dtype` is what the model computes in, by default the checkpoint's. A batch may have up to `max_batch` rows of up
    to `max_length` tokens, by default 2,048 or the model's own limit. `force` replaces files that no export wrote.
    """
    asked = options.Options(
        rank=rank,
        alpha=alpha,
        target_modules=target_modules,  # type: ignore[arg-type]
        dropout=dropout,
        dtype=dtype,  # type: ignore[arg-type]
        max_length=max_length,
        max_batch=max_batch,
        seed=seed,
    )
    asked = options.checked(asked)
    target = destination.Destination(folder, force=force)
    checkpoint = Checkpoint.find(model)
    if os.path.realpath(checkpoint.folder) == target.path:
        raise Error(f"{checkpoint.name!r} is the checkpoint's own folder; export to another")
    with screen.stages(screen.EXPORT_STAGES, shown=progress) as begin:
        begin(screen.BUILDING)
        with extra.importing():
            from executorch_go._export import pipeline

        pipeline.run(checkpoint, asked, target, begin)
    return Path(target.path)
