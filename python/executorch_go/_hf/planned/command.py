"""`from_pretrained`. It checks what it can before the seconds that importing PEFT takes."""

from typing import TYPE_CHECKING, Any, Literal

from executorch_go import _planning
from executorch_go._engine.memory.budget import checked_limit
from executorch_go._errors import Error
from executorch_go._files.loaders import whole_number
from executorch_go._files.source import StrPath
from executorch_go._hf import extra, options

if TYPE_CHECKING:
    import torch
    from peft import PeftConfig, PeftModel


def from_pretrained(
    name_or_folder: StrPath,
    lora_config: "PeftConfig | StrPath | None" = None,
    *,
    dtype: "str | torch.dtype | None" = None,
    bits: int | None = None,
    memory_limit: int | str | None = None,
    precision: Literal["int8"] | None = None,
    **config: Any,
) -> "PeftModel":
    """Loads a Hugging Face model with an adapter, as a real `PeftModel` that trains on our engine.

    It stands for transformers' `from_pretrained` followed by PEFT's `get_peft_model`. The frozen weights are views of
    the mapped checkpoint, which nothing writes to. The first call takes some seconds, in which the model is recorded
    and planned. A call that no plan can serve runs in eager PyTorch, with a warning. It needs the extra `export`.

    Args:
        name_or_folder: A model's name on the hub, or its folder. Without a `lora_config`, it is a saved adapter, which
            is loaded onto the base that it names, ready to train on.
        lora_config: PEFT's configuration of a new adapter, or the folder of a saved one. Its `task_type` says which
            head the model gets, and the default is a language model's.
        dtype: The dtype that the model computes in: float32, bfloat16 or float16. The default is the checkpoint's.
        bits: With 4 or 8, the base is quantized, as by `quantize`. The result is kept in Hugging Face's cache.
        memory_limit: The most memory that the model and its calls may use, as in `load`.
        precision: With `"int8"`, products with the frozen weights are computed in int8. That is faster, and changes
            the results slightly.
        **config: Fields of the model's configuration, such as `num_labels`. With `vocab_size`, the embeddings are
            resized for new tokens before the adapter is added.

    Returns:
        The PEFT model.

    Raises:
        Error: If an option is invalid, the extra is not installed, the model or the adapter cannot be found, its
            weights cannot be mapped, or the adapter does not fit it.
        TypeError: If an option has the wrong type, or is no field of the configuration.
    """
    limit = checked_limit(memory_limit)
    dtype_name = options.checked_dtype(None if dtype == "auto" else dtype)
    if bits is not None and whole_number(bits, "bits") not in (4, 8):
        raise Error(f"bits must be 4 or 8, not {bits}")
    int8 = _planning.wants_int8(precision)
    with extra.importing():
        from executorch_go._hf.planned import loading

    return loading.load(
        name_or_folder, lora_config, loading.Options(dtype_name, bits and int(bits), limit, int8, config)
    )
