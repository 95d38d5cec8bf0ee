"""Decides what a folder needs, writes that aside, checks it, and only then moves it there."""

import contextlib
import dataclasses
import gc
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from executorch_go import _quantize
from executorch_go._caller import stacklevel_of_user
from executorch_go._errors import Error
from executorch_go._files import store
from executorch_go._files.drafts import Draft, finish_interrupted
from executorch_go._files.source import expanded
from executorch_go._hf import extra
from executorch_go._hf.causal_lm import CausalLM
from executorch_go._hf.models import configs
from executorch_go._hf.ship import design, limits, stages, tokenizer, vocabulary
from executorch_go._hf.ship.check import Check
from executorch_go._hf.ship.folder import BASE, PROGRAM, DeviceFolder
from executorch_go._hf.ship.request import Request, Shipped
from executorch_go._hf.ship.tokenizer import Tokenizer
from executorch_go._load import load
from executorch_go._native.messages import ExportBase
from executorch_go._text import quoted


def run(request: Request, trained: CausalLM, begin: Callable[[str], None]) -> Shipped:
    limits.require_shippable(configs.config_of(trained._settings.base))
    finish_interrupted(request.folder)
    device = DeviceFolder(request.folder, request.adapter)
    if tokenizer.is_in(device.path) and device.is_for_training():
        raise Error(f"{str(device.path)!r} has a tokenizer for training, which would be rewritten; ship to another")
    words = vocabulary.of(trained._settings.base)
    wanted = design.choose(trained, device.design(), bits=request.bits, max_length=request.max_length)
    device.require_replaceable_by(wanted, force=request.force)
    device.require_room_for(dict(trained.named_parameters()), force=request.force)
    if device.has_another_model(wanted):
        device.require_no_other_adapters("model")
    writes_tokenizer = request.tokenizer is not False
    found = _tokenizer_for(request, device, trained._settings.base, is_shared=not device.has_another_model(wanted))
    if found and writes_tokenizer:
        found.require_within(words.size)
    wanted = wanted.ending_at(words.end_ids | (found.end_ids if found else set()))
    exports = not device.has(wanted)
    writes_single_file = request.single_file or device.single_file.exists()

    with Draft(device.path) as draft:
        outdated = _write_tokenizer(found, request, device, draft.path) if writes_tokenizer else []
        check = Check(trained, wanted, _tokens(request.prompt, found, words.size), fills_cache=exports)
        if exports:
            with extra.importing("ship"):
                from executorch_go._hf.ship import pipeline

            with _with_base_for(wanted, request, trained, check, draft.path) as model:
                pipeline.run(model, trained._provenance.base, wanted, draft.path, begin)
            # The exporter's graphs are cycles, and hold several copies of the weights.
            gc.collect()

        begin(stages.CHECKING)
        program, base = ((draft.path if exports else device.path) / name for name in (PROGRAM, BASE))
        data = [base, draft.path / device.adapter.name]
        trained.save(data[1], target=program)
        distance = check.run(program, data)
        if writes_single_file:
            with extra.importing("ship"):
                from executorch_go._hf.ship import single_file

            single_file.write(program, data, draft.path / device.single_file.name)
            check.run(draft.path / device.single_file.name, [])
        draft.publish(last=PROGRAM, remove=outdated)

    if writes_tokenizer and not found:
        warnings.warn(
            "neither the adapter nor the checkpoint has a tokenizer.json or a tokenizer.model, and ExecuTorch's runner "
            "does not start without one; ship again with --tokenizer",
            stacklevel=stacklevel_of_user(),
        )
    return Shipped(
        program=device.program,
        base=device.base,
        adapter=device.adapter,
        exported=exports,
        single_file=device.single_file if writes_single_file else None,
        **dataclasses.asdict(distance),
    )


def _tokenizer_for(request: Request, device: DeviceFolder, base: ExportBase, *, is_shared: bool) -> Tokenizer | None:
    """All adapters of a folder's model share one tokenizer."""
    named = None if request.tokenizer is False else request.tokenizer
    brings_none = named is None and not tokenizer.files_in(Path(expanded(request.adapter)))
    if is_shared and brings_none and tokenizer.is_in(device.path):
        return tokenizer.read(device.path, base)
    found = tokenizer.find(named, request.adapter, base)
    if found is None and is_shared:
        return tokenizer.read(device.path, base)
    if found is None or not is_shared or request.tokenizer is False:
        return found
    differences = found.differences_from(device.path, base)
    if differences and not request.force:
        raise Error(
            f"the tokenizer in {str(found.folder)!r} differs from that in {str(device.path)!r} in its "
            f"{' and '.join(differences)}; ship to another folder, name the right one with --tokenizer, or pass "
            "--force (force=True) to replace it"
        )
    if differences:
        device.require_no_other_adapters("tokenizer")
    return found


def _write_tokenizer(found: Tokenizer | None, request: Request, device: DeviceFolder, draft: Path) -> list[str]:
    """Returns the files of the folder that are no part of it."""
    files = found.files_for_runner(request.prompt) if found else {}
    present = tokenizer.files_in(device.path)
    lost = [name for name, content in present.items() if files.get(name) != content]
    if lost and device.design() is None and not request.force:
        raise Error(
            f"shipping would rewrite or remove {quoted(lost)} in {str(device.path)!r}, which it did not write; ship to "
            "another folder, or pass --force (force=True)"
        )
    for name, content in files.items() - present.items():
        store.write_bytes(content, draft / name)
    return [name for name in present if name not in files]


def _tokens(prompt: str, found: Tokenizer | None, size: int) -> list[int]:
    # A model without a tokenizer has no text. Any tokens will do.
    ids = found.encode(prompt) if found else [byte % size for byte in prompt.encode()]
    if not ids:
        raise Error(f"the prompt {prompt!r} has no tokens; give a text that the tokenizer knows")
    return ids


@contextlib.contextmanager
def _with_base_for(
    wanted: design.Design, request: Request, trained: CausalLM, check: Check, draft: Path
) -> Iterator[CausalLM]:
    """A model whose base has the bits that are wanted."""
    if wanted.bits == design.FLOAT_BITS or design.packed_bits(trained):
        yield trained
        return
    export = request.export
    with tempfile.TemporaryDirectory(dir=draft) as folder:
        data = [str(path) for path in export.checkpoint_or([])]
        packed = _quantize.quantize(export.program, data, output=Path(folder, BASE), bits=wanted.bits, progress=False)
        with load(export.path, packed.path) as quantized:
            assert isinstance(quantized, CausalLM)
            check.require_fit_of(quantized, wanted.bits)
            yield quantized
