"""The folder that `train` writes, and the checkpoint of a run that has not ended."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import msgspec

from executorch_go._errors import Code, Error
from executorch_go._files import store
from executorch_go._files.drafts import finish_interrupted
from executorch_go._files.peft_folders import ADAPTER_CONFIG
from executorch_go._files.source import expanded

_UNFINISHED, _PROGRESS, _LOCK = "unfinished-run", "run.json", ".train.lock"
_VERSION = 1
_READ_TOGETHER = (
    *("model*.safetensors", "model.safetensors.index.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer.model", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json"),
)


class _Progress(msgspec.Struct):
    """It is written after its checkpoint, so that one is whole."""

    version: int
    # All that the result depends on.
    settings: dict[str, Any]
    step: int
    first_loss: float


class Output:
    def __init__(self, folder: str, *, force: bool) -> None:
        self.path = Path(expanded(folder))
        self.checkpoints = self.path / _UNFINISHED
        self._force = force
        finish_interrupted(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise Error(f"{folder!r} is a file, and not a folder")
        if (self.path / "config.json").exists():
            raise Error(f"{folder!r} holds a model; write the adapter to a folder of its own")
        others = [path for path in self.path.glob("*") if path != self.checkpoints and not path.name.startswith(".")]
        if others and not force:
            held = (
                "a finished adapter" if (self.path / ADAPTER_CONFIG).exists() else f"files, such as {others[0].name!r}"
            )
            raise Error(f"{folder!r} holds {held}; choose another folder, or pass --force to write there")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        store.make_folder(self.checkpoints)
        lock = filelock.FileLock(self.checkpoints / _LOCK, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise Error(f"another run is writing to {str(self.path)!r}") from None
        except OSError as failure:
            raise Error(f"cannot write to {str(self.path)!r}: {failure.strerror}", Code.ACCESS_FAILED) from None
        try:
            yield
        finally:
            lock.release()

    def to_resume(self, settings: dict[str, Any]) -> _Progress | None:
        """None means to start from the beginning."""
        path = self.checkpoints / _PROGRESS
        if not path.exists():
            return None
        try:
            progress = msgspec.json.decode(path.read_bytes(), type=_Progress)
            obstacle = _difference(progress, settings)
            if not self.checkpoint_at(progress.step).is_dir():
                obstacle = "a checkpoint that is missing"
        except msgspec.DecodeError as failure:
            obstacle = f"a damaged {_PROGRESS} ({failure})"
        if not obstacle:
            return progress
        if not self._force:
            raise Error(
                f"{str(self.path)!r} holds an unfinished run with {obstacle}. Repeat its command to go on with it, "
                "or pass --force to start again"
            )
        path.unlink()
        return None

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"checkpoint-{step}"

    def note_checkpoint(self, settings: dict[str, Any], step: int, first_loss: float) -> None:
        for path in self.checkpoint_at(step).iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        store.write_bytes(
            msgspec.json.encode(_Progress(_VERSION, settings, step, first_loss)), self.checkpoints / _PROGRESS
        )
        for older in set(self.checkpoints.glob("checkpoint-*")) - {self.checkpoint_at(step)}:
            shutil.rmtree(older)

    def drop_checkpoints(self) -> None:
        (self.checkpoints / _PROGRESS).unlink(missing_ok=True)
        shutil.rmtree(self.checkpoints, ignore_errors=True)


def outdated_in(folder: Path, draft: Path) -> list[str]:
    """The files of an earlier model or tokenizer, which transformers would read together with the new ones."""
    return [
        path.name for pattern in _READ_TOGETHER for path in folder.glob(pattern) if not (draft / path.name).exists()
    ]


def _difference(progress: _Progress, settings: dict[str, Any]) -> str | None:
    if progress.version != _VERSION:
        return "a newer release's checkpoint"
    for name, value in json.loads(json.dumps(settings)).items():
        before = progress.settings.get(name)
        if before != value:
            return f"{name} {before} and not {value}" if name.startswith("--") else f"other {name}"
    return None
