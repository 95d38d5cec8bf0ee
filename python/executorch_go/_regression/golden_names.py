"""Names the golden file of a test. Users have files under these names, so a name that was given must stay."""

import os
import re
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

SUFFIX = ".safetensors"
_LONGEST_NAME = 120


class TestId(NamedTuple):
    # The classes around the test, joined by dots.
    classes: str
    # With its parameters.
    name: str

    def __str__(self) -> str:
        return f"{self.classes}.{self.name}" if self.classes else self.name


def file_stem(text: str) -> str:
    plain = _plain(text)
    # The checksum keeps apart names that differ only in what was replaced.
    return plain if plain == text else _with_checksum(text)


def stem_for(test: TestId, neighbours: Collection[TestId], folder: Path) -> str:
    """A stem that no other test of the module has, even where the file system ignores case."""
    usual, unique = _usual_stem(test), _with_checksum(str(test))
    existing = os.listdir(folder) if folder.is_dir() else []
    if unique + SUFFIX in existing:
        return unique
    rivals = [_usual_stem(other) for other in neighbours if other != test]
    if usual in rivals and "::" in test.name:
        return unique
    if usual + SUFFIX in existing:
        return usual
    is_cut_short = usual != file_stem(str(test).replace("::", "."))
    differs_only_by_case = any(rival != usual and rival.lower() == usual.lower() for rival in rivals)
    return unique if is_cut_short or differs_only_by_case else usual


def _usual_stem(test: TestId) -> str:
    """Files of ids with `::` among their parameters are stored under a stem that loses its end."""
    dotted = str(test).replace("::", ".")
    return file_stem(dotted[: len(test.name) - 1] if "::" in test.name else dotted)


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.\[\]-]", "_", text)[:_LONGEST_NAME]


def _with_checksum(text: str) -> str:
    return f"{_plain(text)}-{zlib.crc32(text.encode()):08x}"
