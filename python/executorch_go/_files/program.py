"""A verified program and its data files, as Go describes them."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from executorch_go import _native
from executorch_go._errors import Code, Error
from executorch_go._files import datamap
from executorch_go._files.layout import TensorLayout, from_wire
from executorch_go._files.source import Range, Source, Sources
from executorch_go._text import quoted


def literal_of(wire: dict[str, Any]) -> Any:
    floats = wire.get("floats")
    if floats is None:
        return wire.get("literal")
    return float(floats) if isinstance(floats, str) else [float(text) for text in floats]


@dataclasses.dataclass(frozen=True)
class Value:
    """An input, output or attribute as the file declares it. Only a tensor has a layout."""

    kind: str
    literal: Any
    layout: TensorLayout | None
    name: str
    dtype_code: int
    nbytes: int
    planned: bool
    dynamic: bool
    unbounded: bool
    constant: bool
    stored: list[int] | None

    def __str__(self) -> str:
        if self.layout is not None:
            return f"{self.layout}{' at most' if self.dynamic and not self.unbounded else ''}"
        return self.kind if self.literal is None else f"{self.kind} {self.literal!r}"


def _values(wire: list[dict[str, Any]]) -> list[Value]:
    return [
        Value(
            kind=item["kind"],
            literal=literal_of(item),
            layout=from_wire(item["layout"]) if "layout" in item else None,
            name=item.get("name", ""),
            dtype_code=item["code"],
            nbytes=item["bytes"],
            stored=item.get("range"),
            **{flag: item[flag] for flag in ("planned", "dynamic", "unbounded", "constant")},
        )
        for item in wire
    ]


class Method:
    def __init__(self, number: int, wire: dict[str, Any]) -> None:
        self.number = number
        self.name: str = wire["name"]
        self.inputs, self.outputs = _values(wire["inputs"]), _values(wire["outputs"])
        self.attributes, self.external = _values(wire["attributes"]), _values(wire["external"])
        # The positions of the inputs that the method may write to, as far as that shows without lowering it.
        self.mutable_inputs: list[int] = wire["mutable_inputs"]
        self.operators: dict[str, int] = wire["operators"]
        self.backends: list[str] = wire["backends"]
        self.instructions: int = wire["instructions"]
        self.arena_bytes: int = wire["arena_bytes"]
        self.frozen_elements: int = wire["frozen"]
        self.describes_training: bool = wire["describes_training"]
        # A static view repeats its base's name, and comes after it.
        self.named_tensors = {value.name: value for value in reversed(self.attributes)}
        self.trains = wire["training"] is not None
        self.parameters: list[str] = wire["training"]["parameters"] if self.trains else []
        self.user_outputs = len(self.outputs) - 2 * len(self.parameters)

    def output_names(self) -> list[str]:
        """The keys of golden files, so they must never change."""
        return [
            *(f"output.{position}" for position in range(self.user_outputs)),
            *(f"{role}.{name}" for role in ("grad", "parameter") for name in self.parameters),
        ]

    def declared_parameters(self) -> dict[str, Value]:
        return dict(zip(self.parameters, self.outputs[len(self.outputs) - len(self.parameters) :], strict=True))


@dataclasses.dataclass(frozen=True)
class BundledCase:
    method: str
    inputs: list[Value]
    expected: list[Value]


class Program:
    """The program is verified at once, and its data files when they are first needed."""

    def __init__(self, source: Source, data: Sequence[Source] = (), bundled: bool = False) -> None:
        self._handle = _native.Handle(source)
        opened = _native.call("OpenProgram", self._handle.number, source.handle.number, bundled)
        self.source, self.data, self._bundled = source, list(data), bundled
        self.name = source.name
        self.sources = Sources([source, *data])
        self.range: Range = self.sources.range(opened["range"])
        self.methods: dict[str, Method] = {
            wire["name"]: Method(number, wire) for number, wire in enumerate(opened["methods"])
        }
        self.cases = [BundledCase(c["method"], _values(c["inputs"]), _values(c["expected"])) for c in opened["cases"]]
        self.delegated = any(method.backends for method in self.methods.values())
        self._map: _native.Handle | None = None
        self._entries: dict[str, datamap.Entry] | None = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Program, (self.source, self.data, self._bundled)

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def user_methods(self) -> list[Method]:
        return [method for method in self.methods.values() if not method.describes_training]

    def method(self, name: str) -> Method:
        if not isinstance(name, str) or name not in self.methods:
            known = quoted(method.name for method in self.user_methods())
            raise Error(f"{self.name!r} has no method {name!r}; its methods are {known}")
        return self.methods[name]

    def main_method(self) -> Method:
        """A joint graph if there is one, and "forward" among equals."""
        if not self.methods:
            raise Error(f"{self.name!r} has no methods", Code.INVALID_PROGRAM)
        return max(self.methods.values(), key=lambda method: (method.trains, method.name == "forward"))

    def _data_map(self) -> _native.Handle:
        if self._map is None:
            self._map = datamap.open_map(self.data)
        return self._map

    def entries(self) -> dict[str, datamap.Entry]:
        if self._entries is None:
            self._entries = datamap.entries_of(self._data_map(), self.data)
        return self._entries

    def entry_of(self, value: Value) -> datamap.Entry | None:
        """Where the files hold a tensor's contents, if they do."""
        return (
            datamap.Entry(value.layout, self.sources.range(value.stored))
            if value.stored
            else self.entries().get(value.name)
        )

    def check_data(self, methods: Iterable[Method]) -> None:
        """Raises one error with every key that is missing or does not fit."""
        needy = [method for method in methods if method.external]
        if needy and not self.data:
            keys = dict.fromkeys(value.name for method in needy for value in method.external)
            raise Error(
                f"{self.name!r} keeps tensors in .ptd files, and none was given. It needs the keys {quoted(keys)}",
                Code.INVALID_STATE,
            )
        if needy:
            numbers = json.dumps([method.number for method in needy])
            _native.call("CheckData", self._handle.number, self._data_map().number, numbers)

    def problems(self, check_method: Callable[[Method], object]) -> list[Error]:
        """All that is wrong with the data, then all that a check finds in each method."""

        def check_all_data() -> None:
            # A file that no method needs is read too, so that a wrong one is noticed.
            self._data_map()
            self.check_data(self.methods.values())

        found: dict[str, Error] = {}
        checks: list[Callable[[], object]] = [functools.partial(check_method, m) for m in self.methods.values()]
        for check in [check_all_data, *checks]:
            try:
                check()
            except Error as failure:
                found.setdefault(str(failure), Error(str(failure), failure.code))
        return list(found.values())

    def _data_for(self, method: Method) -> _native.Handle:
        self.check_data([method])
        return self._data_map() if method.external else datamap.open_map([])

    def lower(self, method: Method, **options: object) -> dict[str, Any]:
        data = self._data_for(method)
        plan: dict[str, Any] = _native.call(
            "Lower", self._handle.number, method.number, data.number, _native.request(**options)
        )
        return plan

    def low_rank_updates(self, method: Method) -> list[dict[str, Any]]:
        data = self._data_for(method)
        updates: list[dict[str, Any]] = _native.call("FindUpdates", self._handle.number, method.number, data.number)
        return updates
