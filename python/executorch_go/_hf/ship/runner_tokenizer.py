"""Tries a tokenizer.json in the library that ExecuTorch's runner uses.

That runs in a process of its own, since it logs past Python's streams and can abort.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from executorch_go._text import printable

_TOKENIZER, _TEXTS, _RESULTS = "tokenizer.json", "texts.json", "results.json"


class Result(msgspec.Struct):
    ids: list[int]
    # The tokens, each decoded on its own. None if one is only a part of a character, which Python cannot be given.
    text: str | None


class Reply(msgspec.Struct):
    results: list[Result]
    failure: str = ""


def ask(tokenizer: bytes, texts: list[str]) -> Reply:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _TOKENIZER).write_bytes(tokenizer)
        Path(folder, _TEXTS).write_bytes(msgspec.json.encode(texts))
        child = subprocess.run([sys.executable, "-m", __name__, folder], capture_output=True, check=False)
        if child.returncode:
            return Reply([], failure=_cause(child))
        return Reply(msgspec.json.decode(Path(folder, _RESULTS).read_bytes(), type=list[Result]))


def _cause(child: "subprocess.CompletedProcess[bytes]") -> str:
    """The library's last line says why, and Python's exception only that it failed."""
    lines = child.stderr.decode(errors="replace").splitlines()
    logged = [line.partition("] ")[2] for line in lines if "hf_tokenizer.cpp" in line]
    return printable((logged or lines or [f"exit code {child.returncode}"])[-1][:300])


def _result(tokenizer: Any, text: str) -> Result:
    ids = tokenizer.encode(text, bos=1)
    try:
        return Result(ids, "".join(map(tokenizer.decode, ids)))
    except UnicodeDecodeError:
        return Result(ids, None)


def _answer(folder: Path) -> None:
    from pytorch_tokenizers import CppHFTokenizer  # type: ignore[import-untyped]

    tokenizer = CppHFTokenizer()
    tokenizer.load(str(folder / _TOKENIZER))
    texts = msgspec.json.decode((folder / _TEXTS).read_bytes())
    (folder / _RESULTS).write_bytes(msgspec.json.encode([_result(tokenizer, text) for text in texts]))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
