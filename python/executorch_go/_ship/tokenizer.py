"""Copies a model's tokenizer."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from executorch_go._errors import Error
from executorch_go._files import hub, store
from executorch_go._files.source import FileSource, Range, StrPath, expanded
from executorch_go._native.messages import ExportBase
from executorch_go._text import quoted

if TYPE_CHECKING:
    from executorch_go._model.causal_lm import CausalLM

# ExecuTorch's runner reads either of these.
_MAIN_FILES = ["tokenizer.json", "tokenizer.model"]
_FILES = [*_MAIN_FILES, "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]


def copy(trained: "CausalLM", adapter: StrPath, folder: Path, *, replace: bool) -> None:
    """Unless it is to be replaced, a tokenizer that is there stays, since other adapters use it."""
    own = Path(expanded(adapter))
    if _is_in(folder) and not replace:
        differing = [name for name in _FILES if (own / name).is_file() and _read(own / name) != _read(folder / name)]
        if differing:
            warnings.warn(
                f"{str(folder)!r} keeps its tokenizer, but the adapter has another {quoted(differing)}", stacklevel=3
            )
        return
    source = own if _is_in(own) else _of_checkpoint(trained._settings.base)
    contents = {name: _read(source / name) for name in _FILES}
    for name, content in contents.items():
        if content is not None:
            store.write_bytes(content, folder / name)
        elif replace:
            (folder / name).unlink(missing_ok=True)
    if not _is_in(folder):
        warnings.warn(
            f"neither the adapter nor {str(source)!r} has a tokenizer.json or a tokenizer.model. "
            f"ExecuTorch's runner needs one in {str(folder)!r}",
            stacklevel=3,
        )


def _of_checkpoint(base: ExportBase) -> Path:
    if base.hub_name:
        # An export fetches only the weights. Offline, the cache may have these too.
        with contextlib.suppress(Error):
            return Path(hub.fetch(base.hub_name, _FILES, revision=base.revision))
    return Path(base.path)


def _read(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    file = FileSource(path)
    return Range(file, 0, file.size).read()


def _is_in(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in _MAIN_FILES)
