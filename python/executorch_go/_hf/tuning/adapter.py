"""Opens an adapter's folder for `chat` and `merge`."""

import os

import peft
import transformers

from executorch_go._errors import Code, Error
from executorch_go._files.drafts import finish_interrupted
from executorch_go._files.peft_folders import ADAPTER_CONFIG, has_adapter_config
from executorch_go._files.source import expanded
from executorch_go._hf.planned import saving
from executorch_go._hf.planned.command import from_pretrained
from executorch_go._hf.tuning.tokens import Encoder, load_tokenizer


def require_adapter(folder: str) -> None:
    finish_interrupted(folder)
    if not has_adapter_config(folder):
        raise Error(f"{folder!r} has no {ADAPTER_CONFIG}, so it is no finished adapter's folder", Code.ACCESS_FAILED)


def load_model(folder: str, base: str | None, dtype: str | None) -> peft.PeftModel:
    """`base` is for one that has moved."""
    require_adapter(folder)
    if base is None:
        return from_pretrained(folder, dtype=dtype).eval()
    return from_pretrained(base, folder, dtype=dtype, bits=saving.bits_of(saving.trained_on(folder))).eval()


def tokenizer_of(folder: str, model: peft.PeftModel) -> transformers.PreTrainedTokenizerBase:
    has_own = os.path.exists(os.path.join(expanded(folder), "tokenizer_config.json"))
    return load_tokenizer(expanded(folder) if has_own else model.config.name_or_path)


def end_tokens(model: peft.PeftModel, tokenizer: transformers.PreTrainedTokenizerBase) -> list[int]:
    """The base's own, and those that `train` teaches."""
    stated = model.generation_config.eos_token_id
    ends = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    ends += Encoder(tokenizer).end_of_turn() if tokenizer.chat_template else []
    return [each for each in dict.fromkeys(ends) if each is not None]
