"""A verified program and its data files."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from executorch_go._errors import Code, Error
from executorch_go._files import datamap
from executorch_go._files.loaders import source_of, sources_of, with_export
from executorch_go._files.source import Source, Sources
from executorch_go._native import go, messages
from executorch_go._native.messages import Method, Value
from executorch_go._native.runtime import Handle
from executorch_go._native.values import literal_of
from executorch_go._text import quoted


def output_names(method: Method) -> list[str]:
    """The keys of golden files, so they must never change."""
    return [
        *(f"output.{position}" for position in range(method.user_outputs)),
        *(f"grad.{name}" for name in method.parameters),
        *(f"parameter.{name}" for name in method.parameters),
    ]


def attribute_named(method: Method, name: str) -> Value | None:
    """A static view repeats its base's name, and comes after it."""
    return next((value for value in method.attributes if value.name == name), None)


class Program:
    """The program is verified at once, and its data files when they are first needed."""

    def __init__(self, source: Source, data: Sequence[Source] = (), bundled: bool = False) -> None:
        self.handle = Handle(source)
        # A forked child cannot ask for these.
        go.tables()
        described = go.open_program(self.handle, source.handle, bundled=bundled)
        self.name = source.name
        self.source = source
        self.data = list(data)
        self.sources = Sources([source, *data])
        self.range = self.sources.range(described.range)
        self.methods = {method.name: method for method in described.methods}
        self.cases = described.cases
        self.delegated = described.delegated
        self._bundled = bundled
        self._main = described.main
        self._map: Handle | None = None
        self._entries: dict[str, datamap.Entry] | None = None
        # The numbers of the methods whose data is known to fit.
        self._checked: set[int] = set()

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

    def constant(self, name: str) -> Any:
        """The number or text that a method returns without computing anything, or None."""
        outputs = self.methods[name].outputs if name in self.methods else []
        return literal_of(outputs[0]) if len(outputs) == 1 else None

    def main_method(self) -> Method:
        if self._main is None:
            raise Error(f"{self.name!r} has no methods", Code.INVALID_PROGRAM)
        return self.methods[self._main]

    def where(self, method: Method) -> str:
        """Names a method in messages."""
        return f"method {method.name!r} of {self.name!r}"

    def data_map(self) -> Handle:
        if self._map is None:
            self._map = datamap.open_map(self.data)
        return self._map

    def entries(self) -> dict[str, datamap.Entry]:
        if self._entries is None:
            self._entries = datamap.entries_of(self.data_map(), self.data)
        return self._entries

    def entry_of(self, value: Value) -> datamap.Entry | None:
        """Where the files hold a tensor's contents, if they do."""
        if value.stored is None:
            return self.entries().get(value.name)
        return datamap.Entry(value.layout, self.sources.range(value.stored))

    def unreadable_data(self) -> list[str]:
        """Why ExecuTorch's runtime cannot take the data files as they are."""
        return [f"{source.name!r} {reason}" for source in self.data if (reason := go.why_unreadable(source.handle))]

    def check_data(self, methods: Iterable[Method]) -> None:
        """Raises one error with every key that is missing or does not fit."""
        needy = [
            method for method in methods if (method.external or method.blobs) and method.number not in self._checked
        ]
        if not needy:
            return
        if not self.data:
            names = [value.name for method in needy for value in method.external]
            keys = dict.fromkeys([*names, *(blob.key for method in needy for blob in method.blobs)])
            raise Error(
                f"{self.name!r} keeps tensors in .ptd files, and none was given. It needs the keys {quoted(keys)}",
                Code.INVALID_STATE,
            )
        numbers = [method.number for method in needy]
        go.check_data(self.handle, self.data_map(), numbers)
        self._checked.update(numbers)

    def problems(self, check_method: Callable[[Method], object]) -> list[Error]:
        """All that is wrong with the data, then all that a check finds in each method."""

        def check_all_data() -> None:
            # A file that no method needs is read too, so that a wrong one is noticed.
            self.data_map()
            self.check_data(self.methods.values())

        found: dict[str, Error] = {}
        checks: list[Callable[[], object]] = [functools.partial(check_method, m) for m in self.methods.values()]
        for check in [check_all_data, *checks]:
            try:
                check()
            except Error as failure:
                found.setdefault(str(failure), Error(str(failure), failure.code))
        return list(found.values())

    def plan(
        self,
        method: Method,
        options: messages.RunnerOptions,
        *,
        variant: messages.Variant = messages.Variant(),
        varying: tuple[str, ...] = (),
        is_lent: bool = False,
    ) -> messages.Plan:
        if not is_lent:
            self.check_data([method])
        # A bad data file must not stop a method that needs none.
        data = self.data_map() if method.external else datamap.open_map([])
        request = messages.PlanRequest(options, method.number, variant, varying, is_lent)
        return go.plan(self.handle, data, request)


def open_program(path: object, data: object) -> Program:
    """Takes whatever `load` does."""
    path, data = with_export(path, data)
    return Program(source_of(path), sources_of(data))
