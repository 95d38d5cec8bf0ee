"""Makes the export that `ship` and a regression test need, for an adapter that was trained without one."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator

import huggingface_hub
import peft
import transformers

from executorch_go._errors import Code, Error
from executorch_go._files.exports import export_at
from executorch_go._files.source import StrPath, expanded
from executorch_go._hf.export.command import export
from executorch_go._hf.models import configs
from executorch_go._hf.options import ALL_LINEAR
from executorch_go._hf.planned import loading, saving
from executorch_go._hf.tuning.adapter import require_adapter
from executorch_go._quantize import quantize


@contextlib.contextmanager
def export_for(
    adapter: StrPath,
    *,
    progress: bool,
    dtype: str | None = None,
    require: Callable[[transformers.PreTrainedConfig], None] = lambda _: None,
) -> Iterator[str]:
    """`require` may refuse the base before any work."""
    name = expanded(adapter)
    if export_at(name):
        raise Error(f"{name!r} is an export, so give the adapter too, and then the folder to write")
    require_adapter(name)
    lora = loading.saved_config(name)
    if not isinstance(lora, peft.LoraConfig):
        raise Error(f"only LoRA can be exported, and {name!r} is {lora.peft_type.value}", Code.NOT_SUPPORTED)
    checkpoint = loading.base_named_by(lora, name)
    require(configs.config_of(checkpoint.describe()))
    checkpoint.open_weights()
    # The system's temporary folder may be in memory, and a quantized base is large.
    with tempfile.TemporaryDirectory(dir=huggingface_hub.cached_assets_path("executorch_go", "exports")) as run:
        export(
            checkpoint.folder,
            run,
            rank=lora.r,
            alpha=lora.lora_alpha,
            # Only that adapts the parameters of experts.
            target_modules=ALL_LINEAR if lora.target_parameters else _targets_of(name),
            dtype=dtype,
            progress=progress,
        )
        if bits := saving.bits_of(saving.trained_on(name)):
            quantize(run, bits=bits, progress=progress)
        yield run


def _targets_of(adapter: str) -> list[str]:
    """By its weights, which also follow such fields as layers_to_transform."""
    keys = peft.load_peft_weights(adapter, device="cpu")
    return [key.removeprefix("base_model.model.").partition(".lora_")[0] for key in keys if ".lora_" in key]
