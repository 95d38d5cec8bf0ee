"""Gives a regression test its program with an adapter, and leaves what the test has loaded as it is."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

from executorch_go._compat.module import ExecuTorchModule
from executorch_go._compat.training import TrainingModule
from executorch_go._errors import BadTypeError, type_name
from executorch_go._files.exports import export_at
from executorch_go._files.peft_folders import has_adapter_config
from executorch_go._files.source import StrPath
from executorch_go._hf import extra
from executorch_go._load import load
from executorch_go._model.model import Model
from executorch_go._trial import Runnable


def _is_peft_folder(program: object) -> bool:
    return isinstance(program, str | os.PathLike) and not export_at(program) and has_adapter_config(program)


@contextlib.contextmanager
def program_of(program: Any, data: Any, adapter: StrPath | None, *, runtime: str) -> Iterator[tuple[Runnable, Any]]:
    """Gives the program and its data. An adapter that stands alone gets an export for the while."""
    if hasattr(program, "peft_config"):
        raise BadTypeError("a PEFT model cannot be checked as it is; give the folder of its save_pretrained")
    with contextlib.ExitStack() as stack:
        if _is_peft_folder(program):
            if adapter is not None or data is not None:
                raise BadTypeError(f"{os.fspath(program)!r} is an adapter that names its base, so it takes no other")
            if runtime == "executorch":
                raise BadTypeError(
                    "ExecuTorch's runtime allocates for an export's largest batch, so export the base with a small "
                    "max_batch and max_length, and check that with this adapter"
                )
            with extra.importing():
                from executorch_go._hf.export.of_adapter import export_for

            # In 16 bits, the results would depend on the processor by more than the tolerance of float32 gradients.
            program, adapter = stack.enter_context(export_for(program, dtype="float32", progress=False)), program
        if adapter is None:
            yield program, data
            return
        model = stack.enter_context(_own_model(program, data))
        model.load_adapter(adapter)
        yield model, None


def _own_model(program: Any, data: Any) -> Model:
    if isinstance(program, ExecuTorchModule | TrainingModule):
        raise BadTypeError(f"an adapter needs the program's path or what `load` returns, not {type_name(program)}")
    if not isinstance(program, Model):
        return load(program, data)
    if data is not None:
        raise BadTypeError("a module that is loaded already takes no data")
    return copy.deepcopy(program)
