"""The files that a folder stands for in a comparison."""

import glob
import os
from typing import Any

from executorch_go._errors import Code, Error
from executorch_go._files.datamap import read_entries
from executorch_go._files.exports import export_at
from executorch_go._files.peft_folders import ADAPTER_CONFIG
from executorch_go._files.source import expanded
from executorch_go._text import quoted


def files_of(path: str, given: list[object]) -> tuple[object, list[object]]:
    """What is compared, and the data for it if that is a program. Any other path stands for itself."""
    for item in given:
        if isinstance(item, str | os.PathLike) and os.path.exists(os.path.join(expanded(item), ADAPTER_CONFIG)):
            raise Error(
                f"{os.fspath(item)!r} is a PEFT folder, whose keys are not a program's. Compare it with another, "
                "or make a .ptd of it with load_adapter and save"
            )
    if export := export_at(path):
        own_keys = _keys_in(export.own_data)
        adapters = [item for item in given if _keys_in(item) & own_keys]
        data = export.data_over([item for item in given if item not in adapters])
        return export.program, _overlaid(data, adapters)

    programs, own_data = (sorted(glob.glob(os.path.join(glob.escape(path), form))) for form in ("*.pte", "*.ptd"))
    if len(programs) > 1:
        raise Error(f"the folder {path!r} has several programs, {quoted(programs)}; give one", Code.ACCESS_FAILED)
    if programs:
        return programs[0], _overlaid([*own_data], given)
    is_checkpoint = bool(glob.glob(os.path.join(glob.escape(path), "*.safetensors")))
    return own_data if own_data and not is_checkpoint else path, given


def _overlaid(own: list[object], given: list[object]) -> list[object]:
    """A file that is given replaces those that have any of its keys."""
    replaced = _keys_in(given)
    return [*(item for item in own if not replaced or not _keys_in(item) & replaced), *given]


def _keys_in(data: Any) -> set[str]:
    return set(read_entries(data))
