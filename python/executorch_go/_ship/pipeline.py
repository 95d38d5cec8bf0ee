"""The stages that make a program and its base, in order."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from executorch_go import _quantize
from executorch_go._engine import executorch_runtime
from executorch_go._engine.modes import NoAutocast
from executorch_go._export import screen
from executorch_go._export.adapted import explaining_failures
from executorch_go._files.datamap import Entry, read_entries
from executorch_go._files.exports import ExportFolder
from executorch_go._model.causal_lm import CausalLM
from executorch_go._native import go
from executorch_go._native.messages import ExportSettings
from executorch_go._ship import lowering, weights
from executorch_go._ship.decoder import Decoder, FusedDecoder
from executorch_go._ship.design import FLOAT_BITS, Design, base_of, packed_bits
from executorch_go._ship.folder import DESIGN_METHOD, DeviceFolder

# The runner feeds a longer prompt in parts. The program's memory, that for logits above all, grows with this.
MOST_TOKENS_IN_A_CALL = 128


@torch.inference_mode(False)
def run(
    export: ExportFolder, trained: CausalLM, design: Design, device: DeviceFolder, begin: Callable[[str], None]
) -> None:
    settings = trained._settings
    # The exporter looks these operators up in ExecuTorch's libraries.
    executorch_runtime.import_libraries(["llama", "quantized_decomposed"])
    with (
        _base_for(export, trained, design, device) as base,
        explaining_failures(settings.base.name),
        screen.without_logs(),
        torch.random.fork_rng(devices=[]),
        NoAutocast(),
    ):
        with torch.device("cpu"):
            model = weights.device_model(settings, base, design.length, keeps_levels=design.bits != FLOAT_BITS)
            kind = FusedDecoder if FusedDecoder.suits(model.get_base_model(), design.length) else Decoder
            decoder = kind(model, design.length)
        constants = _constants(settings, model.config.get_text_config(), design)
        constants["use_sdpa_with_kv_cache"] = kind is FusedDecoder
        files = lowering.lowered(decoder, constants["get_max_seq_len"], constants, begin)
    device.write(*files)


@contextlib.contextmanager
def _base_for(
    export: ExportFolder, trained: CausalLM, design: Design, device: DeviceFolder
) -> Iterator[dict[str, Entry]]:
    if design.bits == FLOAT_BITS or packed_bits(trained):
        yield base_of(trained)
        return
    with tempfile.TemporaryDirectory(prefix=".executorch_go-", dir=device.path, ignore_cleanup_errors=True) as folder:
        data = [str(path) for path in export.checkpoint_or([])]
        packed = _quantize.quantize(
            export.program, data, output=Path(folder, "base.ptd"), bits=design.bits, progress=False
        )
        yield read_entries([packed.path])


def _constants(settings: ExportSettings, config: Any, design: Design) -> dict[str, Any]:
    """What ExecuTorch's runner asks a program, and then what we do."""
    generation = json.loads(settings.base.generation_config or "{}")
    tokens = {
        method: generation.get(field, getattr(config, field, None))
        for method, field in (("get_bos_id", "bos_token_id"), ("get_eos_ids", "eos_token_id"))
    }
    return {
        **{method: ids for method, ids in tokens.items() if ids is not None},
        "enable_dynamic_shape": True,
        "get_max_context_len": design.length,
        "get_max_seq_len": min(design.length, MOST_TOKENS_IN_A_CALL),
        "get_vocab_size": config.vocab_size,
        "use_kv_cache": True,
        go.tables().alpha_method: float(settings.lora.lora_alpha),
        DESIGN_METHOD: msgspec.json.encode(design).decode(),
    }
