"""Shows what `inspect` has found: a summary for one screen, and every detail on request."""

import html
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from executorch_go._native import go
from executorch_go._native.messages import FoldItem
from executorch_go._text import byte_count, counted, mebibytes, printable, quoted, shaped

Row = tuple[str, ...]
Described = dict[str, Any]
# How much of each the summary has.
_KEYS_SHOWN, _PARAMETERS_SHOWN, _VALUES_SHOWN, _NAMES_SHOWN = 16, 4, 3, 6
_MOST_ROWS_IN_HTML = 100
_HINT = "For every tensor and operator, give --all, or call details()."


class _Table(NamedTuple):
    title: str
    rows: list[Row]

    def as_text(self) -> str:
        return f"{printable(self.title)}\n{textwrap.indent(self._drawn('plain'), '  ')}"

    def as_html(self, heading: str) -> str:
        return f"<{heading}>{html.escape(printable(self.title))}</{heading}>\n{self._drawn('html')}"

    def _drawn(self, style: str) -> str:
        return tabulate([list(map(printable, row)) for row in self.rows], tablefmt=style, disable_numparse=True)


def _shape(item: Described) -> str:
    if "dtype" not in item:
        return str(item.get("kind", "blob"))
    packing = f", packed as {item['encoding']}" if "encoding" in item else ""
    return shaped(item["dtype"], item["sizes"]) + (" at most" if item.get("dynamic") else packing)


def _bytes_of(items: Sequence[Described]) -> int:
    return sum(item["bytes"] for item in items)


def _total(items: Sequence[Described], noun: str) -> str:
    return f"{counted(len(items), noun)}, {byte_count(_bytes_of(items))}"


def _tensor_rows(items: Sequence[Described]) -> list[Row]:
    return [(item["name"], _shape(item), byte_count(item["bytes"])) for item in items]


def _shapes_of(alike: Sequence[Described]) -> str:
    return f"{len(alike):,} x {_shape(alike[0])}" if len(alike) > 1 else _shape(alike[0])


def _folded_rows(items: Sequence[Described]) -> list[Row]:
    """One for each weight of a layer, the largest first."""
    groups = go.fold_layers([FoldItem(item["name"], _shape(item)) for item in items])
    members = [(group.name, [items[position] for position in group.members]) for group in groups]
    members.sort(key=lambda pair: -_bytes_of(pair[1]))
    return [(name, _shapes_of(own), byte_count(_bytes_of(own))) for name, own in members]


def _first_rows(rows: list[Row], count: int) -> list[Row]:
    return rows if len(rows) <= count else [*rows[: count - 1], (f"and {len(rows) - count + 1} more",)]


def _first_of(texts: Sequence[str], count: int, separator: str = ", ") -> str:
    more = f" and {len(texts) - count} more" if len(texts) > count else ""
    return separator.join(texts[:count]) + more


def _values(values: Sequence[Described], names: Sequence[str] = ()) -> str:
    shapes = list(map(_shape, values))
    if len(values) > 1 and len(set(shapes)) == 1:
        described = _shapes_of(values)
    else:
        described = _first_of(shapes, _VALUES_SHOWN, "; ") or "none"
    return f"{described}: {_first_of(list(map(str, names)), _NAMES_SHOWN)}" if names else described


def _memory_rows(plan: Described) -> list[Row]:
    """An export's largest inputs are far beyond any that it gets."""
    sizes = plan.get("one_row", plan)
    inputs = f"one row of {sizes['tokens']:,} tokens" if "one_row" in plan else "the largest inputs"

    def both(private: int, mapped: int) -> str:
        return f"{mebibytes(private)} private; {mebibytes(private + mapped)} resident, plus torch itself"

    return [
        ("memory", f"as predicted for {inputs}"),
        ("with no limit", both(sizes["peak_bytes"], plan["mapped_bytes"])),
        ("least memory_limit", both(sizes["least_peak_bytes"], plan["least_mapped_bytes"])),
    ]


def _method_rows(method: Described) -> list[Row]:
    plan = method["plan"]
    rows: list[Row] = [
        ("inputs", _values(method["inputs"], method["input_names"])),
        ("outputs", _values(method["outputs"])),
        ("backends", ", ".join(method["backends"])),
        ("test cases", str(method["test_cases"] or "")),
        ("needs", _total(method["keys_needed"], "key") if method["keys_needed"] else ""),
        ("instructions", f"{method['instructions']:,}, of {counted(len(method['operators']), 'operator')}"),
    ]
    if plan:
        fused = ", ".join(f"{count} {kernel}" for kernel, count in plan["fused"].items())
        rows += [("steps", f"{plan['steps']:,}" + (f"; fused: {fused}" if fused else "")), *_memory_rows(plan)]
    return [row for row in rows if row[1]]


def _export_rows(export: Described) -> list[Row]:
    packing = f", packed as {' and '.join(export['encodings'])}" if export.get("encodings") else ""
    targets = export["target_modules"]
    where = repr(targets) if isinstance(targets, str) else _first_of(list(targets), _NAMES_SHOWN + 1)
    return [
        ("base", f"{export['base']}, in {export['dtype']}{packing}"),
        ("LoRA", f"rank {export['r']}, alpha {export['lora_alpha']:g}, dropout {export['lora_dropout']:g}"),
        ("on", where),
    ]


def _setting(value: object) -> str:
    return quoted(value) if isinstance(value, list | tuple) else str(value)


class Report(dict[str, Any]):
    """What `inspect` found, as a dict of the plain data that `executorch-go inspect --json` prints.

    It prints as a summary. In a notebook, the rest follows in closed sections.
    """

    def details(self) -> str:
        """Lists every setting, tensor and operator, as `executorch-go inspect --all` does.

        Returns:
            Tables, as text.
        """
        tables = [self._heading(), *self._details(folded=False)]
        return "\n\n".join(table.as_text() for table in tables if table.rows)

    def _heading(self) -> _Table:
        rows: list[Row] = [("format", f"{self['format']}, {byte_count(self['bytes'])}")]
        return _Table(self["path"], rows + (_export_rows(self["export"]) if "export" in self else []))

    def _summary(self) -> Iterator[_Table]:
        heading = self._heading()
        methods = sorted(self.get("methods", []), key=lambda method: -method["instructions"])
        if methods[1:]:
            heading.rows.append(("other methods", _first_of([each["name"] for each in methods[1:]], _NAMES_SHOWN)))
        yield heading
        if keys := self.get("keys"):
            yield _Table(_total(keys, "key"), _first_rows(_folded_rows(keys), _KEYS_SHOWN))
        for method in methods[:1]:
            yield _Table(f"method {method['name']}", _method_rows(method))
            if trainable := method["trainable"]:
                rows = _first_rows(_folded_rows(trainable), _PARAMETERS_SHOWN)
                yield _Table(_total(trainable, "trainable parameter"), rows)

    def _details(self, *, folded: bool) -> Iterator[_Table]:
        rows_of = _folded_rows if folded else _tensor_rows
        yield _Table("settings", [(name, _setting(value)) for name, value in self.get("export", {}).items()])
        yield _Table("keys", rows_of(self.get("keys", [])))
        for method in self.get("methods", []):
            title = f"method {method['name']}"
            values = [
                (f"{role} {position}", _shape(item))
                for role in ("input", "output")
                for position, item in enumerate(method[f"{role}s"])
            ]
            arenas = ("arenas in ExecuTorch", byte_count(method["arena_bytes"]))
            names = [("input names", quoted(method["input_names"]))] if method["input_names"] else []
            yield _Table(title, [*_method_rows(method), *values, *names, arenas])
            yield _Table(f"{title}: trainable parameters", rows_of(method["trainable"]))
            yield _Table(f"{title}: keys needed", rows_of(method["keys_needed"]))
            operators = sorted(method["operators"].items(), key=lambda pair: -pair[1])
            yield _Table(f"{title}: operators", [(name, str(count)) for name, count in operators])

    def __repr__(self) -> str:
        return "\n".join([*(table.as_text() for table in self._summary()), _HINT])

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """IPython would show the plain dict."""
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        parts = [table.as_html("h4") for table in self._summary()]
        for title, rows in self._details(folded=True):
            if rows:
                table = _Table(title, _first_rows(rows, _MOST_ROWS_IN_HTML))
                parts.append(f"<details>{table.as_html('summary')}</details>")
        # Jupyter would typeset text between dollar signs.
        return '<div class="tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div>"
