"""Shows text that came from a file."""

import unicodedata
from collections.abc import Iterable, Sequence

from tqdm import tqdm


def printable(text: str) -> str:
    """Escapes what a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """Keeps newlines, tabs and what joins emoji."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


def quoted(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shaped(dtype: object, sizes: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(sizes)}"


def mebibytes(count: int) -> str:
    """Rounded up, and in a form that memory_limit takes."""
    return f"{-(-count // 2**20)}MiB"


def byte_count(count: int) -> str:
    return str(tqdm.format_sizeof(count, "B")) if count >= 1000 else f"{count}B"


def summary_of(failure: Exception) -> str:
    """torch's messages may run to pages, and begin with what matters."""
    first_lines = " ".join(str(failure).strip().splitlines()[:2])
    return f"{type(failure).__name__}: {printable(first_lines[:400])}"
