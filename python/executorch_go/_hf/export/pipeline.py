"""The stages of an export, in order."""

import functools
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

from executorch_go import _quiet, _verify
from executorch_go._engine.steps.modes import NoAutocast
from executorch_go._errors import Code, Error
from executorch_go._files import store
from executorch_go._files.program import Program
from executorch_go._files.source import BufferSource
from executorch_go._hf import screen
from executorch_go._hf.export import graph
from executorch_go._hf.export.cache import CachedProgram
from executorch_go._hf.export.destination import Destination
from executorch_go._hf.export.loss import NextTokenLoss
from executorch_go._hf.models.adapted import Adapted, adapt, explaining_failures
from executorch_go._hf.models.checkpoint import Checkpoint
from executorch_go._hf.models.frozen import named_tensors
from executorch_go._hf.options import Options
from executorch_go._native import go, messages

INPUTS = ["input_ids", "attention_mask", "labels"]
# The number of layers from which a trial is worth its time.
_DEEP = 8


# This also turns gradients on, which the backward pass needs.
@torch.inference_mode(False)
def run(checkpoint: Checkpoint, options: Options, destination: Destination, begin: Callable[[str], None]) -> None:
    with explaining_failures(checkpoint.name), NoAutocast():
        adapted = adapt(checkpoint, options)
        settings = messages.ExportSettings(adapted.base, adapted.dtype, adapted.lora, INPUTS)
        module = NextTokenLoss(adapted.model, adapted.frozen)
        with _quiet.without_logs():
            program = _program(module, adapted, settings, options.max_batch, begin)
    begin(screen.WRITING)
    with destination.draft() as draft:
        with explaining_failures(checkpoint.name):
            needed = _write(draft.path, program, module, adapted)
        base_keys = sorted(needed & {weight.key for weight in adapted.frozen.values()})
        destination.publish(draft, settings, base_keys)


def _program(
    module: NextTokenLoss,
    adapted: Adapted,
    settings: messages.ExportSettings,
    max_batch: int,
    begin: Callable[[str], None],
) -> bytes:
    tensors = dict(named_tensors(module))
    keys = {name: adapted.frozen[tensor].key if tensor in adapted.frozen else name for name, tensor in tensors.items()}
    stored_as = [str(tensor.dtype) for tensor in tensors.values()]
    bounds = [adapted.max_length, max_batch]
    cached = CachedProgram(module, [settings.base.config, settings.dtype, settings.lora, bounds, keys, stored_as])
    program = cached.read()
    if program is None:
        rows = range(1, max_batch + 1)
        trace = functools.partial(graph.joint_program, module, INPUTS, keys, rows=rows, max_length=adapted.max_length)
        _try_one_layer(adapted, trace, begin)
        program = trace(begin=begin)
        cached.write(program)
    return program


def _try_one_layer(adapted: Adapted, trace: Callable[..., bytes], begin: Callable[[str], None]) -> None:
    """Meets in seconds what would stop the later stages of a deep model after minutes."""
    depth = getattr(adapted.model.config, "num_hidden_layers", 0)
    stacks = [each for each in adapted.model.modules() if isinstance(each, torch.nn.ModuleList) and len(each) == depth]
    if depth < _DEEP or len(stacks) != 1 or not any(each.requires_grad for each in stacks[0][0].parameters()):
        return
    begin(screen.TRYING)
    begun: list[str] = []
    try:
        with mock.patch.object(stacks[0], "_modules", {"0": stacks[0][0]}):
            trace(begin=begun.append)
    except Exception:
        # The model's own code may have missed its other layers. A real fault there shows as early in the real run.
        if begun != [screen.FORWARD]:
            raise


def _write(draft: Path, program: bytes, module: NextTokenLoss, adapted: Adapted) -> set[str]:
    """Writes all but the record, and checks that it loads. Returns the keys that the program reads."""
    method = Program(BufferSource(program)).main_method()
    needed = {value.name for value in method.external}
    own = {name: tensor for name, tensor in named_tensors(module) if name in needed and tensor not in adapted.frozen}
    trainable = {name: own.pop(name) for name in method.parameters}

    names = go.tables().export_files
    store.write_bytes(program, draft / names.program)
    store.save_ptd(trainable, draft / names.adapter)
    store.save_ptd(own, draft / names.constants)
    # Windows cannot move a file that is mapped.
    own_data = [BufferSource((draft / name).read_bytes()) for name in (names.adapter, names.constants)]
    problems = _verify.problems_of(Program(BufferSource(program, names.program), [*own_data, *adapted.sources]))
    if problems:
        raise Error("\n".join(problems), Code.NOT_SUPPORTED)
    return needed
