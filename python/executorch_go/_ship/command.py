"""`ship`. It checks what it can before the minutes that an export takes, and skips that if it was made before."""

import dataclasses
from pathlib import Path

from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._export import extra, screen
from executorch_go._files import store
from executorch_go._files.exports import export_at
from executorch_go._files.source import StrPath
from executorch_go._ship import tokenizer
from executorch_go._ship.folder import DeviceFolder
from executorch_go._text import byte_count

USUAL_PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest to sleep."


@dataclasses.dataclass(frozen=True)
class Shipped:
    """What `ship` wrote, and how closely it matches the trained model on the prompt. It prints as a short summary.

    Attributes:
        program: The `.pte` file for inference.
        base: The `.ptd` file with the frozen weights.
        adapter: The `.ptd` file with LoRA's weights.
        exported: False if the program and the base were there already, and were not written again.
        largest_difference: The largest absolute difference between a logit from ExecuTorch's runtime and the trained
            model's.
        relative_difference: The norm of the logits' difference, divided by the norm of the trained model's logits.
        agreeing_tokens: The number of positions at which both have the same likeliest next token.
        tokens: The number of positions that were compared.
    """

    program: Path
    base: Path
    adapter: Path
    exported: bool
    largest_difference: float
    relative_difference: float
    agreeing_tokens: int
    tokens: int

    def __str__(self) -> str:
        written = [self.program, self.base, self.adapter] if self.exported else [self.adapter]
        lines = [f"wrote {str(path)!r} ({byte_count(path.stat().st_size)})" for path in written]
        lines.append(
            f"on ExecuTorch's runtime, the logits differ from the trained model's by {self.relative_difference:.2g} "
            f"of their norm and by {self.largest_difference:.2g} at most"
        )
        lines.append(f"the likeliest next token is the same at {self.agreeing_tokens} of {self.tokens} positions")
        return "\n".join(lines)


def ship(
    run: StrPath,
    adapter: StrPath,
    folder: StrPath,
    *,
    bits: int | None = None,
    max_length: int | None = None,
    prompt: str = USUAL_PROMPT,
    force: bool = False,
    progress: bool = True,
) -> Shipped:
    """Writes the files for ExecuTorch's LLM runner: an XNNPACK program, its base, an adapter and the tokenizer.

    The first run takes minutes. If the folder has the program for this export already, only the adapter is added, which
    takes seconds. At the end, the files are run on ExecuTorch's runtime and compared with the trained model. It needs
    the extra `export`.

    Args:
        run: The folder that `export` made.
        adapter: The trained weights, in any form that `Model.load_adapter` takes. The adapter's new file is named after
            it.
        folder: The folder to write. It is created if it does not exist.
        bits: The bits for each weight of the base: 4, 8 or 32. The default is that of the folder's program if it is
            from this export. Otherwise it is that of a quantized export, or else 32.
        max_length: The number of tokens that the KV cache holds. The default is that of the folder's program if it is
            from this export. Otherwise it is the export's, or one less if that is the model's sliding window.
        prompt: The text for the comparison. The default is an English sentence.
        force: Whether to replace a program of another export or of other options, or another adapter of the same name.
        progress: Whether to show the stages as they run.

    Returns:
        The paths of the files, and the result of the comparison.

    Raises:
        Error: If `run` is not an export, the adapter does not fit, an option is invalid, or the extra is not installed.
            Also if the model has LoRA on an embedding or cannot be exported, or the folder cannot be written or has
            files that only `force` replaces.
        TypeError: If an option has the wrong type.

    Warns:
        UserWarning: If `bits` is 4 or 8 and the export is not quantized, so that the device gets other weights than the
            adapter was trained on.
    """
    from executorch_go._model.causal_lm import CausalLM
    from executorch_go._model.loading import load
    from executorch_go._ship import check, design

    if not isinstance(prompt, str):
        raise BadTypeError(f"prompt must be a str, not {type_name(prompt)}")
    export = export_at(run)
    if export is None:
        raise Error(f"{str(run)!r} is not the folder of an export, which `export` makes", Code.ACCESS_FAILED)
    with screen.stages(screen.SHIP_STAGES, shown=progress) as begin, load(run) as trained:
        assert isinstance(trained, CausalLM)
        begin(screen.BUILDING)
        trained.load_adapter(adapter)
        device = DeviceFolder(folder, adapter)
        wanted = design.choose(trained, device.design(), bits, max_length)
        exports = not device.has(wanted)
        if exports:
            device.require_replaceable(force=force)
        device.require_room_for(dict(trained.named_parameters()), force=force)
        store.make_folder(device.path)
        if exports:
            with extra.importing():
                from executorch_go._ship import pipeline

            pipeline.run(export, trained, wanted, device, begin)
        begin(screen.WRITING)
        trained.save(device.adapter, target=device.program)
        tokenizer.copy(trained, adapter, device.path, replace=exports and force)
        distance = check.distance(trained, device, wanted, prompt)
    return Shipped(device.program, device.base, device.adapter, exports, **dataclasses.asdict(distance))
