"""Tells the folder of a PEFT adapter from others, without importing PEFT."""

import os

from executorch_go._files.source import StrPath, expanded

ADAPTER_CONFIG = "adapter_config.json"


def has_adapter_config(folder: StrPath) -> bool:
    return os.path.isfile(os.path.join(expanded(folder), ADAPTER_CONFIG))
