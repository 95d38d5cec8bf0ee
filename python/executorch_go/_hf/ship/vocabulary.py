"""What a checkpoint's configuration says of its tokens."""

import dataclasses
import json
from typing import Any

from executorch_go import _quiet
from executorch_go._hf.models import configs
from executorch_go._native.messages import ExportBase


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    size: int
    start_id: int | None
    end_ids: set[int]


def of(base: ExportBase) -> Vocabulary:
    with _quiet.without_logs():
        config = configs.config_of(base).get_text_config()
    generation = json.loads(base.generation_config or "{}")

    def field(name: str) -> Any:
        given = generation.get(name)
        return getattr(config, name, None) if given is None else given

    ends = field("eos_token_id")
    return Vocabulary(
        size=config.vocab_size,
        start_id=field("bos_token_id"),
        end_ids={ends} if isinstance(ends, int) else set(ends or []),
    )
