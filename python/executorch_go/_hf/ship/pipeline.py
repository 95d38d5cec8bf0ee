"""The stages that make a program and its base, in order."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch

from executorch_go import _quiet
from executorch_go._engine.delegates import executorch_runtime
from executorch_go._engine.steps.modes import NoAutocast
from executorch_go._errors import Code, Error
from executorch_go._files import store
from executorch_go._hf.causal_lm import CausalLM
from executorch_go._hf.models.adapted import explaining_failures
from executorch_go._hf.ship import lowering, vocabulary, weights
from executorch_go._hf.ship.decoder import Decoder, FusedDecoder
from executorch_go._hf.ship.design import FLOAT_BITS, Design, base_of
from executorch_go._hf.ship.folder import BASE, DESIGN_METHOD, PROGRAM
from executorch_go._native import go
from executorch_go._native.messages import Base, ExportSettings

# Told of no end token, the runner would stop at token 0.
_NO_TOKEN = -1


@torch.inference_mode(False)
def run(source: CausalLM, trained_on: Base, design: Design, draft: Path, begin: Callable[[str], None]) -> None:
    """Writes the program and the base to `draft`. It does not use the model's adapter.

    `trained_on` is the base that its adapters must have, which is not the source's if `ship` has quantized that.
    """
    settings = source._settings
    base = base_of(source)
    # The exporter looks these operators up in ExecuTorch's libraries.
    executorch_runtime.import_libraries(["llama", "quantized_decomposed"])
    with (
        explaining_failures(settings.base.name),
        _quiet.without_logs(),
        torch.random.fork_rng(devices=[]),
        NoAutocast(),
    ):
        with torch.device("cpu"):
            model = weights.device_model(settings, base, design.length, keeps_levels=design.bits != FLOAT_BITS)
            kind = FusedDecoder if FusedDecoder.suits(model.get_base_model(), design.length) else Decoder
            decoder = kind(model, design.length)
        constants = _constants(settings, trained_on, design) | {"use_sdpa_with_kv_cache": kind is FusedDecoder}
        program, data = lowering.lowered(decoder, design.length, constants, begin)
    store.write_bytes(program, draft / PROGRAM)
    try:
        # Joining the pieces would take as much memory again as the base.
        with (draft / BASE).open("wb") as file:
            data.write_to_file(file)
            file.flush()
            os.fsync(file.fileno())
    except OSError as failure:
        raise Error(f"cannot write {BASE} in {str(draft)!r}: {failure.strerror}", Code.ACCESS_FAILED) from None


def _constants(settings: ExportSettings, trained_on: Base, design: Design) -> dict[str, Any]:
    """What ExecuTorch's runner asks a program, and then what we do."""
    words = vocabulary.of(settings.base)
    return {
        **({} if words.start_id is None else {"get_bos_id": words.start_id}),
        "get_eos_ids": list(design.end_ids) or [_NO_TOKEN],
        "enable_dynamic_shape": True,
        "get_max_context_len": design.length,
        # If a call took fewer tokens than the cache, the runner would take that for a ring, and run past its end.
        "get_max_seq_len": design.length,
        "get_vocab_size": words.size,
        "use_kv_cache": True,
        go.tables().alpha_method: float(settings.lora.lora_alpha),
        go.tables().base_method: msgspec.json.encode(trained_on).decode(),
        DESIGN_METHOD: msgspec.json.encode(design).decode(),
    }
