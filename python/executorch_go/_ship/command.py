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
    """What `ship` wrote, and how ExecuTorch's logits for the prompt compare with the trained model's.

    `exported` is false if the program and the base were there already. `relative_difference` is the norm of the
    difference over the norm of the logits, and `agreeing_tokens` counts the positions with the same likeliest token.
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
    """Writes what ExecuTorch's LLM runner takes: an XNNPACK program, its base, an adapter and the tokenizer.

    `run` is an export's folder, and `adapter` is anything that `load_adapter` takes. If `folder` has the program for
    this export already, only the adapter is written. `bits` is 4, 8 or 32, and `max_length` the length of the KV
    cache. By default both are those of the folder's program, or else those of training. The result is run on `prompt`.
    `force` replaces another program, or another adapter of the same name.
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
