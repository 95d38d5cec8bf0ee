"""Finds the tokenizer that an adapter was trained with, and makes its files for ExecuTorch's runner."""

import dataclasses
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from executorch_go import _quiet
from executorch_go._errors import Code, Error
from executorch_go._files import hub
from executorch_go._files.source import FileSource, Range, StrPath, expanded
from executorch_go._hf.ship import runner_tokenizer, tokenizer_rewrite
from executorch_go._native.messages import ExportBase
from executorch_go._text import printable

_MAIN, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_VOCABULARIES = [_MAIN, "tokenizer.model"]
FILES = [*_VOCABULARIES, _CONFIG, "special_tokens_map.json", "chat_template.jinja"]
_SAMPLES = ["In 1984, it's said, a cat\nslept for 12 hours (really).", " A café in 東京 🙂"]


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    folder: Path
    files: dict[str, bytes]
    # What transformers makes of those.
    loaded: Any

    @property
    def end_ids(self) -> set[int]:
        return {self.loaded.eos_token_id} - {None}

    def encode(self, text: str) -> list[int]:
        return list(self.loaded.encode(text))

    def require_within(self, size: int) -> None:
        token, number = max(self.loaded.get_vocab().items(), key=lambda item: item[1], default=("", 0))
        if number >= size:
            raise Error(
                f"the tokenizer in {str(self.folder)!r} has the token {token!r} with id {number}, but the model's "
                f"vocabulary has {size}. Name a smaller one with --tokenizer, pass --no-tokenizer, or resize the "
                "model's embeddings and export it"
            )

    def differences_from(self, folder: Path, base: ExportBase) -> list[str]:
        """In what the folder's tokenizer, if it has one, is another."""
        try:
            other = read(folder, base)
        except Error:
            return ["files"]
        if other is None:
            return []
        samples = self._samples()
        are_same = {
            "vocabulary": self.loaded.get_vocab() == other.loaded.get_vocab(),
            "merges": self._description()["model"].get("merges") == other._description()["model"].get("merges"),
            "encoding": list(map(self.encode, samples)) == list(map(other.encode, samples)),
            "end token": self.end_ids == other.end_ids,
            "chat template": self.loaded.chat_template == other.loaded.chat_template,
        }
        return [name for name, is_same in are_same.items() if not is_same]

    def files_for_runner(self, prompt: str) -> dict[str, bytes]:
        """Fails unless the runner's library then encodes and decodes as transformers does."""
        original = self._description()
        rewritten = tokenizer_rewrite.for_runner(original)
        files = self.files | {_MAIN: json.dumps(rewritten, ensure_ascii=False).encode()}
        if _CONFIG in files and rewritten["added_tokens"] != original["added_tokens"]:
            files[_CONFIG] = json.dumps(tokenizer_rewrite.config_as_is(json.loads(files[_CONFIG])), indent=2).encode()
        problem = self._problem_in_runner(files[_MAIN], [*self._samples(), self._expressible(prompt)])
        if problem:
            raise Error(
                f"ExecuTorch's runner cannot use the tokenizer in {str(self.folder)!r}: {problem}. "
                "Name another with the same tokens with --tokenizer, or pass --no-tokenizer if your app has its own",
                Code.NOT_SUPPORTED,
            )
        return files

    def _problem_in_runner(self, main_file: bytes, texts: list[str]) -> str | None:
        backend = self.loaded.backend_tokenizer
        reply = runner_tokenizer.ask(main_file, texts)
        if reply.failure:
            return f"it does not load there ({reply.failure})"
        for text, result in zip(texts, reply.results, strict=True):
            ids = self.encode(text)
            if result.ids != ids:
                return f"it encodes {text[:200]!r} as {result.ids[:50]}, and transformers as {ids[:50]}"
            if result.text is None or backend.decoder is None:
                continue
            decoded = backend.decode(ids, skip_special_tokens=False)
            # A space at the start belongs to the first word, which the runner cannot tell from any other.
            if result.text.lstrip() != decoded.lstrip():
                return f"it decodes {decoded[:200]!r} as {result.text[:200]!r}"
        return None

    def _description(self) -> dict[str, Any]:
        return dict(json.loads(self.loaded.backend_tokenizer.to_str()))

    def _samples(self) -> list[str]:
        return [self._expressible(text) for text in [*_SAMPLES, self._conversation()]]

    def _conversation(self) -> str:
        """A text with added tokens in it."""
        turns = [("user", "Hello."), ("assistant", "Who is there?"), ("user", "A cat")]
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return str(self.loaded.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        # There may be no template, or one that demands other messages. The runner never reads it.
        except Exception:
            return f"Hello.{self.loaded.eos_token or ''}Who is there?"

    def _expressible(self, text: str) -> str:
        """Leaves out the characters that have no token, for which no result is right."""
        backend = self.loaded.backend_tokenizer

        def if_known(match: re.Match[str]) -> str:
            ids = backend.encode(match[0] * 2, add_special_tokens=False).ids
            return match[0] if match[0] in backend.decode(ids, skip_special_tokens=False) else ""

        added = sorted(self.loaded.get_added_vocab(), key=len, reverse=True)
        return re.sub("|".join([*map(re.escape, added), "."]), if_known, text, flags=re.DOTALL)


def find(named: StrPath | None, adapter: StrPath, base: ExportBase) -> Tokenizer | None:
    """The one that is named, or else the adapter's, or else the checkpoint's."""
    if named is not None:
        path = Path(expanded(named))
        found = read(path.parent if path.name in _VOCABULARIES else path, base)
        if found is None:
            raise Error(f"{str(path)!r} is no folder with a tokenizer.json or a tokenizer.model", Code.ACCESS_FAILED)
        return found
    own = Path(expanded(adapter))
    # An adapter may bring no more than a chat template.
    return read(own, base) or read(_of_checkpoint(base), base, over=files_in(own))


def is_in(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def read(folder: Path, base: ExportBase, over: dict[str, bytes] | None = None) -> Tokenizer | None:
    if not is_in(folder):
        return None
    files = files_in(folder) | (over or {})
    try:
        return Tokenizer(folder, files, _load(files, base, is_checkpoint=(folder / "config.json").is_file()))
    # The libraries raise no narrower kind.
    except Exception as failure:
        cause = printable(" ".join(str(failure).split())[:300])
        raise Error(f"cannot read the tokenizer in {str(folder)!r}: {cause}", Code.INVALID_ARGUMENT) from failure


def _load(files: dict[str, bytes], base: ExportBase, *, is_checkpoint: bool) -> Any:
    """As in training. transformers builds some tokenizers anew, so that tokenizer.json alone does not tell."""
    is_bare = _MAIN in files and _CONFIG not in files
    kind = transformers.PreTrainedTokenizerFast if is_bare else transformers.AutoTokenizer
    with tempfile.TemporaryDirectory() as folder, _quiet.without_logs():
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        if not is_bare and (is_checkpoint or "tokenizer_class" not in json.loads(files.get(_CONFIG, "{}"))):
            Path(folder, "config.json").write_text(base.config, encoding="utf-8")
        loaded = kind.from_pretrained(folder, trust_remote_code=False)
    # A tokenizer that was saved during training has the settings of its last batch.
    loaded.backend_tokenizer.no_padding()
    loaded.backend_tokenizer.no_truncation()
    _leave_texts_open(loaded.backend_tokenizer)
    return loaded


def _leave_texts_open(backend: tokenizers.Tokenizer) -> None:
    """An end token after each text suits training. After a prompt, it would leave nothing to go on with."""
    description = json.loads(backend.to_str())
    description["post_processor"] = tokenizer_rewrite.without_suffix(description["post_processor"])
    if description["post_processor"]:
        backend.post_processor = tokenizers.Tokenizer.from_str(json.dumps(description)).post_processor


def _of_checkpoint(base: ExportBase) -> Path:
    if not base.hub_name:
        return Path(base.path)
    try:
        # An export fetches only the weights.
        return Path(hub.fetch(base.hub_name, FILES, revision=base.revision))
    except Error as failure:
        if is_in(Path(base.path)):
            return Path(base.path)
        raise Error(f"{failure}; name a folder that has its tokenizer with --tokenizer", failure.code) from failure


def files_in(folder: Path) -> dict[str, bytes]:
    sources = {name: FileSource(folder / name) for name in FILES if (folder / name).is_file()}
    return {name: Range(source, 0, source.size).read() for name, source in sources.items()}
