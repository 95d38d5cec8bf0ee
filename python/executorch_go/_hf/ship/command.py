"""`ship`. It checks what it can before the minutes that an export takes, and skips that if it was made before."""

import contextlib
from typing import Literal

from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files.exports import export_at
from executorch_go._files.source import StrPath
from executorch_go._hf import extra, screen
from executorch_go._hf.ship import stages
from executorch_go._hf.ship.request import USUAL_PROMPT, Request, Shipped


def ship(
    run: StrPath,
    adapter: StrPath,
    folder: StrPath | None = None,
    *,
    bits: int | None = None,
    max_length: int | None = None,
    tokenizer: StrPath | Literal[False] | None = None,
    single_file: bool = False,
    prompt: str = USUAL_PROMPT,
    other_base: bool = False,
    force: bool = False,
    progress: bool = True,
) -> Shipped:
    """Writes the files for ExecuTorch's LLM runner: an XNNPACK program, its base, an adapter and the tokenizer.

    The first run takes minutes. If the folder has the program for this export already, only the adapter is added, which
    takes seconds. The files are run on ExecuTorch's runtime, and reach the folder only if they match the trained model.
    It needs the extra `ship`.

    An adapter of `train` or `from_pretrained` knows its base, and needs no export: call `ship(adapter, folder)`.

    Args:
        run: The folder that `export` made.
        adapter: The trained weights, in any form that `Model.load_adapter` takes. The adapter's new file is named after
            it.
        folder: The folder to write. It is created if it does not exist.
        bits: The bits for each weight of the base: 4, 8 or 32. The default is that of the folder's program if it is
            from this export. Otherwise it is that of a quantized export, or else 32.
        max_length: The number of tokens that the KV cache holds. The default is that of the folder's program if it is
            from this export. Otherwise it is the export's, up to 2,048 unless that was given one. It is one less if
            that is the model's sliding window.
        tokenizer: The folder of the tokenizer that the adapter was trained with. The default is the adapter's folder if
            that has one, then the one in `folder`, and else the checkpoint's. False writes none, for an app that
            tokenizes for itself.
        single_file: Whether to also write one `.pte` file that holds the program, the base and the adapter, for runners
            that take no data file. One that the adapter has in the folder is always renewed.
        prompt: The text for the comparison. The default is an English sentence.
        other_base: Whether to take an adapter that was trained on another base, such as this one before it was
            quantized.
        force: Whether to replace a program of another export or of other options, another tokenizer, or another adapter
            of the same name.
        progress: Whether to show the stages as they run.

    Returns:
        The paths of the files, and the result of the comparison.

    Raises:
        Error: If `run` is not an export, the adapter does not fit, an option is invalid, or the extra is not installed.
            If the model has LoRA on an embedding or cannot be exported, or its logits on the runtime are too far from
            the trained model's. If the runner cannot use the tokenizer, or that has tokens which the model lacks. If
            the folder cannot be written, has files that only `force` replaces, or has adapters that would no longer
            fit. The folder is then as it was.
        TypeError: If an option has the wrong type.

    Warns:
        UserWarning: If no tokenizer is found, without which the runner does not start.
    """
    from executorch_go._hf.causal_lm import CausalLM
    from executorch_go._load import load

    if not isinstance(prompt, str):
        raise BadTypeError(f"prompt must be a str, not {type_name(prompt)}")
    with contextlib.ExitStack() as stack:
        if folder is None:
            adapter, folder = run, adapter
            with extra.importing("ship"):
                from executorch_go._hf.export.of_adapter import export_for
                from executorch_go._hf.ship.limits import require_shippable

            run = stack.enter_context(export_for(adapter, progress=progress, require=require_shippable))
        export = export_at(run)
        if export is None:
            raise Error(f"{str(run)!r} is not the folder of an export, which `export` makes", Code.ACCESS_FAILED)
        request = Request(
            export=export,
            adapter=adapter,
            folder=folder,
            bits=bits,
            max_length=max_length,
            tokenizer=tokenizer,
            single_file=single_file,
            prompt=prompt,
            force=force,
        )
        begin = stack.enter_context(screen.stages(stages.STAGES, shown=progress))
        trained = stack.enter_context(load(run))
        assert isinstance(trained, CausalLM)
        begin(stages.BUILDING)
        trained.load_adapter(adapter, other_base=other_base)
        with extra.importing("ship"):
            from executorch_go._hf.ship import shipment

        return shipment.run(request, trained, begin)
