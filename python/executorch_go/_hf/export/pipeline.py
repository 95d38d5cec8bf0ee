"""The stages of an export, in order."""

import warnings
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from executorch_go import _quiet, _verify
from executorch_go._caller import stacklevel_of_user
from executorch_go._engine.steps.modes import NoAutocast
from executorch_go._errors import Code, Error
from executorch_go._files import store
from executorch_go._files.program import Program
from executorch_go._files.source import FileSource
from executorch_go._hf import screen
from executorch_go._hf.batches import INPUTS
from executorch_go._hf.export.destination import Destination
from executorch_go._hf.export.loss import NextTokenLoss
from executorch_go._hf.models import configs
from executorch_go._hf.models.adapted import Adapted, adapt, explaining_failures
from executorch_go._hf.models.checkpoint import Checkpoint
from executorch_go._hf.models.frozen import named_tensors
from executorch_go._hf.models.stored import as_stored, parts_of
from executorch_go._hf.options import ALL_LINEAR, MOST_ROWS, Options
from executorch_go._native import go, messages
from executorch_go._native.messages import BatchShape
from executorch_go._recording.log import Keys, Stored
from executorch_go._recording.step import Input, Step, joint_program

# What a model gets by default if it has no one graph for all that it takes, and a device in any case.
_MODEST = BatchShape(rows=8, length=2048)
_SPARE_POSITIONS = 4


# This also turns gradients on, which the backward pass needs.
@torch.inference_mode(False)
def run(checkpoint: Checkpoint, options: Options, destination: Destination, begin: Callable[[str], None]) -> None:
    with explaining_failures(checkpoint.name), NoAutocast():
        adapted = adapt(checkpoint, options)
    step, own = _step_of(adapted)
    with destination.draft() as draft:

        def write_graph(bounds: BatchShape) -> None:
            with NoAutocast(), _quiet.without_logs():
                program = joint_program(step, bounds)
            store.write_bytes(program, draft.path / go.tables().export_files.program)

        begin(screen.RECORDING)
        with explaining_failures(checkpoint.name):
            caveat = _within_best_bounds(write_graph, options, adapted.max_length)
            begin(screen.WRITING)
            method = Program(FileSource(draft.path / go.tables().export_files.program, mmap_mode=None)).main_method()
            unreached = [key for key, tensor in own.items() if tensor.requires_grad and key not in method.parameters]
            lora = _without(unreached, adapted, options)
            needed = _write_data(draft.path, method, own | step.keys.literals, adapted)
        cache_length = 0 if options.max_length else min(adapted.max_length, _MODEST.length)
        settings = messages.ExportSettings(adapted.base, adapted.dtype, lora, list(INPUTS), cache_length)
        destination.publish(draft, settings, sorted(needed & {*adapted.frozen.values()}))
    if caveat:
        warnings.warn(caveat, stacklevel=stacklevel_of_user())


def _step_of(adapted: Adapted) -> tuple[Step, dict[str, Tensor]]:
    """Also gives the tensors that the checkpoint lacks, by their keys."""
    module = NextTokenLoss(adapted.model)
    names = {tensor: name for name, tensor in reversed(list(named_tensors(module))) if not parts_of(tensor)}
    trained = [each for each in module.parameters() if each.requires_grad]
    stored = {tensor: Stored(key, as_stored(tensor).dtype) for tensor, key in (names | adapted.frozen).items()}
    keys = Keys(stored, weights={*adapted.frozen, *trained}, parts_of=parts_of)
    inputs = dict.fromkeys(INPUTS, Input(torch.int64))
    step = Step(module, inputs, module, keys, trained, thresholds=configs.thresholds(adapted.model.config))
    return step, {name: tensor for tensor, name in names.items() if tensor not in adapted.frozen}


def _within_best_bounds(write_graph: Callable[[BatchShape], None], options: Options, length: int) -> str | None:
    """Says why, if it has lowered the defaults."""
    rows, shorter = options.max_batch or MOST_ROWS, options.max_length or min(length, _MODEST.length)
    candidates = [(rows, length), (rows, shorter), (options.max_batch or _MODEST.rows, shorter)]
    pending = [BatchShape(*each) for each in dict.fromkeys(candidates)]
    may_shorten = not options.max_length and shorter == length > 2 * _SPARE_POSITIONS
    cause = None
    while True:
        bounds = pending.pop(0)
        try:
            write_graph(bounds)
            break
        except Error as failure:
            # Some models, such as ProphetNet, keep a few of their positions for themselves, and fail beyond the rest.
            if not pending and may_shorten and isinstance(failure.__cause__, RuntimeError):
                pending, may_shorten = [BatchShape(bounds.rows, length - _SPARE_POSITIONS)], False
            if not pending:
                raise
            cause = failure
    if cause is None:
        return None
    return f"the export takes only {bounds.rows} rows of {bounds.length} tokens: beyond that, {cause}"


def _without(unreached: list[str], adapted: Adapted, options: Options) -> messages.ExportLoRA:
    """All linear layers may include some that text never reaches, such as those of cross-attention."""
    if not unreached:
        return adapted.lora
    idle = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in unreached}
    if options.target_modules != ALL_LINEAR:
        raise Error(f"its loss does not depend on {unreached[0]!r}; leave that module out of the targets")
    reached = sorted({*adapted.model.base_model.targeted_module_names} - idle)
    return msgspec.structs.replace(adapted.lora, target_modules=reached)


def _write_data(draft: Path, method: messages.Method, own: dict[str, Tensor], adapted: Adapted) -> set[str]:
    """Writes the two data files, and checks that all loads. Returns the keys that the program reads."""
    names = go.tables().export_files

    def written(name: str) -> FileSource:
        # Windows cannot move a file that is mapped.
        return FileSource(draft / name, mmap_mode=None)

    needed = {value.name for value in method.external}
    constants = {key: tensor.contiguous() for key, tensor in sorted(own.items()) if key in needed}
    store.save_ptd({key: constants.pop(key) for key in method.parameters}, draft / names.adapter)
    store.save_ptd(constants, draft / names.constants)
    problems = _verify.problems_of(
        Program(written(names.program), [written(names.adapter), written(names.constants), *adapted.sources])
    )
    if problems:
        raise Error("\n".join(problems), Code.NOT_SUPPORTED)
    return needed
