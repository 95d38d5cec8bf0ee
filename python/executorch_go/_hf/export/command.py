"""`export`. It checks what it can before the seconds that importing the exporter takes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from executorch_go._errors import Error
from executorch_go._files.source import StrPath
from executorch_go._hf import extra, options, screen
from executorch_go._hf.export import destination
from executorch_go._hf.models.checkpoint import Checkpoint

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
    max_batch: int | None = None,
    seed: int = 0,
    force: bool = False,
    progress: bool = True,
) -> Path:
    """Exports a Hugging Face causal language model with LoRA, as a folder that `load` can train.

    The folder holds the joint graph and LoRA's initial weights. The frozen weights are not copied, and stay in the
    checkpoint. It needs the extra `export`, and not ExecuTorch. Run no model in another thread meanwhile.

    Args:
        model: The model's name on the Hugging Face hub, or a folder that `save_pretrained` wrote. Its weights must be
            in safetensors.
        folder: The folder to write. An earlier export there is replaced.
        rank: LoRA's rank.
        alpha: LoRA's alpha. The update is scaled by `alpha / rank`.
        target_modules: The layers that get LoRA, as in PEFT: a list of names, or one regular expression. The default is
            `"all-linear"`.
        dropout: The probability of LoRA's dropout, at least 0 and under 1.
        dtype: The dtype that the model computes in: float32, bfloat16 or float16. The default is the checkpoint's.
            LoRA's own weights are always float32.
        max_length: The most tokens that a row of a batch may have. The default is the model's own limit, up to
            131,072.
        max_batch: The most rows that a batch may have. The default is 256.
        seed: The seed for LoRA's initial weights.
        force: Whether to replace files in the folder that no export wrote, or that were changed since.
        progress: Whether to show the stages as they run.

    Returns:
        The absolute path of the folder.

    Raises:
        Error: If an option is out of range, the extra is not installed, or the model cannot be found or exported. Also
            if the folder cannot be written, is the checkpoint's own, or has files that only `force` replaces.
        TypeError: If an option has the wrong type.

    Warns:
        UserWarning: If no one graph serves the default bounds, and they are lowered.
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
            from executorch_go._hf.export import pipeline

        pipeline.run(checkpoint, asked, target, begin)
    return Path(target.path)
