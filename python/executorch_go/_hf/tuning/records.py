"""Reads a dataset's records, each with its position. Every value stays as it was written."""

import csv
import glob
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from executorch_go._errors import Code, Error
from executorch_go._files.source import expanded
from executorch_go._hf import extra
from executorch_go._text import quoted, summary_of

# In the order of preference.
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")
_BLANK = re.compile(r"\s*")
_NO_DELIMITER = "\x1f"


class Record(NamedTuple):
    position: str
    fields: Any


class Splits(NamedTuple):
    train: list[Record]
    held_out: list[Record] | None


class Number(float):
    """A number in a JSON file, whose `str` is what the file has, such as 1.50."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def read(data: str) -> Splits:
    path = Path(expanded(data))
    if path.is_file():
        return Splits(_in_files([path]), None)
    if path.is_dir():
        return _in_folder(path)
    if path.suffix.lower() in _READERS or data.count("/") > 1 or data.startswith((".", "/", "~")):
        raise Error(f"there is no file or folder {data!r}", Code.ACCESS_FAILED)
    return _in_splits(data, _by_datasets(data, lambda datasets: datasets.load_dataset(data)))


def _in_folder(folder: Path) -> Splits:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        saved = _by_datasets(str(folder), lambda datasets: datasets.load_from_disk(str(folder)))
        return _in_splits(str(folder), saved if isinstance(saved, dict) else {"train": saved})
    # A copy of a dataset on the hub has its files in data/.
    files = sorted(
        path for pattern in ("*", "data/*") for path in folder.glob(pattern) if path.suffix.lower() in _READERS
    )
    by_split: dict[str, list[Path]] = {}
    for path in files:
        by_split.setdefault(re.split(r"[^a-z]", path.name.lower())[0], []).append(path)
    if "train" not in by_split:
        raise Error(f"{str(folder)!r} has no file such as train.jsonl, train.csv or train.parquet", Code.ACCESS_FAILED)
    held_out = next((_in_files(by_split[name]) for name in _HELD_OUT if name in by_split), None)
    return Splits(_in_files(by_split["train"]), held_out)


def _in_files(paths: list[Path]) -> list[Record]:
    """Several must be the numbered parts of one."""
    if len({re.sub(r"[-_.]\d+", "", str(path)) for path in paths}) > 1:
        raise Error(f"it is unclear which of {quoted(map(str, paths))} to use; keep one, or name it")
    records = []
    for path in paths:
        if path.suffix.lower() not in _READERS:
            raise Error(f"the name {str(path)!r} must end in one of {quoted(_READERS)}, which says its format")
        records += list(_READERS[path.suffix.lower()](path))
    if not records:
        raise Error(f"{str(paths[0])!r} has no records")
    return records


def _by_datasets(name: str, load: Callable[[Any], Any]) -> Any:
    with extra.importing("train"):
        import datasets

    try:
        return load(datasets)
    # They come from the hub's client, Arrow and the file system.
    except Exception as failure:
        kind = "cannot read" if os.path.exists(name) else "there is no such file, and the hub does not give"
        raise Error(f"{kind} {name!r}: {summary_of(failure)}", Code.ACCESS_FAILED) from failure


def _in_splits(name: str, splits: dict[str, Iterable[Any]]) -> Splits:
    if "train" not in splits:
        raise Error(f"{name!r} has no split 'train', but only {quoted(splits)}")

    def rows(split: str) -> list[Record]:
        return list(_numbered(f"{name!r}, split {split!r}", _without_nulls(list(splits[split]))))

    return Splits(rows("train"), next((rows(split) for split in _HELD_OUT if split in splits), None))


def _numbered(source: str, rows: Iterable[Any]) -> Iterator[Record]:
    return (Record(f"{source}, record {number}", row) for number, row in enumerate(rows, 1))


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the fields of all others in its column."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _line(path: Path, number: int) -> str:
    return f"{str(path)!r}, line {number}"


def _text_of(path: Path) -> str:
    """With any line ends as newlines."""
    try:
        data = path.read_bytes()
        text = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
        # A file that was joined from others has their byte order marks inside it.
        return text.replace("\n\ufeff", "\n")
    except OSError as failure:
        raise Error(f"cannot read {str(path)!r}: {failure.strerror}", Code.ACCESS_FAILED) from None
    except UnicodeDecodeError as failure:
        line = 1 + failure.object.count(b"\n", 0, failure.start)
        raise Error(
            f"{_line(path, line)}: it is not UTF-8, and its encoding cannot be known; save it as UTF-8"
        ) from None


def _in_text(path: Path) -> Iterator[Record]:
    lines = enumerate(_text_of(path).split("\n"), 1)
    return (Record(_line(path, number), {"text": line}) for number, line in lines if line.strip())


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"it has the key {max(names, key=names.count)!r} twice")
    return fields


def _in_json(path: Path) -> Iterator[Record]:
    """One array, or any number of objects, whatever the name ends in."""
    text, decoder = _text_of(path), json.JSONDecoder(parse_float=Number, object_pairs_hook=_unique)
    start, end, line = 0, 0, 1
    while (following := _BLANK.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", start, following)
        start = following
        try:
            value, after = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as failure:
            raise Error(f"{_line(path, line)}: the JSON that starts here is not valid: {failure}") from None
        if isinstance(value, list) and not end and _BLANK.fullmatch(text, after):
            yield from _numbered(repr(str(path)), value)
        else:
            yield Record(_line(path, line), value)
        end = after


def _in_table(path: Path) -> Iterator[Record]:
    # Excel's hint, which the header makes needless.
    text = re.sub(r"\Asep=.$", "", _text_of(path), flags=re.MULTILINE | re.IGNORECASE)
    header = text.lstrip().partition("\n")[0]
    delimiters = [each for each in ",;\t" if each in re.sub(r'"[^"]*"', "", header)]
    if len(delimiters) > 1:
        raise Error(
            f"{str(path)!r}: its header has both {quoted(delimiters)}, so it is unclear which parts the columns"
        )
    csv.field_size_limit(2**31 - 1)
    quoting: Any = csv.QUOTE_NONE if delimiters == ["\t"] and _has_bare_quotes(text, header) else csv.QUOTE_MINIMAL
    rows = csv.reader(io.StringIO(text), delimiter=(*delimiters, _NO_DELIMITER)[0], quoting=quoting, strict=True)
    names: list[str] = []
    line = 1
    try:
        for row in rows:
            if not "".join(row).strip() or row == names:
                pass
            elif not names:
                names = row
            elif len(row) != len(names):
                raise ValueError(f"it has {len(row)} columns, and the header has {len(names)}; check its quotes")
            else:
                yield Record(_line(path, line), _unique([pair for pair in zip(names, row, strict=True) if pair[0]]))
            line = rows.line_num + 1
    except csv.Error as failure:
        raise Error(f"{_line(path, line)}: its quotes do not pair up ({failure})") from None
    except ValueError as failure:
        raise Error(f"{_line(path, line)}: {failure}") from None


def _has_bare_quotes(text: str, header: str) -> bool:
    """Many programs write tab-separated files with no quoting. Each line is then a row, whatever its quotes."""
    rows = [line.split("\t") for line in text.split("\n") if line.strip()]
    is_bare = (cell.startswith('"') and not re.fullmatch(r'"([^"]|"")*"', cell) for row in rows for cell in row)
    return all(len(row) == 1 + header.count("\t") for row in rows) and any(is_bare)


def _in_parquet(path: Path) -> Iterator[Record]:
    # A plain path would be taken for a pattern.
    pattern = glob.escape(str(path))
    rows = _by_datasets(
        str(path), lambda datasets: list(datasets.load_dataset("parquet", data_files=pattern, streaming=True)["train"])
    )
    return _numbered(repr(str(path)), _without_nulls(rows))


_READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".jsonl": _in_json,
    ".ndjson": _in_json,
    ".json": _in_json,
    ".csv": _in_table,
    ".tsv": _in_table,
    ".parquet": _in_parquet,
    ".txt": _in_text,
}
