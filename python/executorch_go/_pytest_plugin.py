"""The `pte_regression` fixture. pytest imports this in every run, so torch and Go wait until it is used.

It must also load in pytest 6, which lacks the names in the annotations.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from executorch_go import _golden_names
from executorch_go._golden_names import TestId

if TYPE_CHECKING:
    from executorch_go._regression import Subject

_COLLECTED = "executorch_go-collected"


def _file_id(item: pytest.Item) -> str:
    return item.nodeid.partition("::")[0]


def _test_id(item: pytest.Item) -> TestId:
    """It is made from the parent's id, since pytest-xdist appends a group to the item's own."""
    classes = item.parent.nodeid.split("::")[1:] if item.parent else []
    return TestId(".".join(classes), item.name)


class _Collected:
    """Notes the tests of each module, even those that a selection then leaves out."""

    def __init__(self) -> None:
        self.by_file: dict[str, list[pytest.Item]] = {}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, None]:
        outcome = yield
        made = None if outcome.excinfo else outcome.get_result()
        for item in made if isinstance(made, list) else [made]:
            if isinstance(item, pytest.Item):
                self.by_file.setdefault(_file_id(item), []).append(item)


class PteRegression:
    """Compares a program's results with a golden file, in a folder named after the test's module."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._test_file = request.path if hasattr(request, "path") else Path(request.node.fspath)
        self._folder = self._test_file.with_suffix("")
        collected: Any = request.config.pluginmanager.get_plugin(_COLLECTED)
        neighbours = [_test_id(item) for item in collected.by_file.get(_file_id(request.node), [])]
        self._stem = _golden_names.stem_for(_test_id(request.node), neighbours, self._folder)
        self._regenerate = request.config.getoption("pte_regen")
        self._checks = 0

    def _next_golden(self, basename: str | None) -> Path:
        self._checks += basename is None
        if basename:
            stem = _golden_names.file_stem(basename)
        else:
            stem = f"{self._stem}.{self._checks}" if self._checks > 1 else self._stem
        return self._folder / f"{stem}{_golden_names.SUFFIX}"

    def _located(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._located(member) for member in item]
        if (
            isinstance(item, str | os.PathLike)
            and not os.path.exists(item)
            and (self._test_file.parent / item).exists()
        ):
            return self._test_file.parent / item
        return item

    def check(
        self,
        program: Subject,
        inputs: Any = (),
        data: Any = None,
        *,
        method: str = "forward",
        basename: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        """Checks the user outputs and the named gradients. Relative paths are also looked for beside the test."""
        __tracebackhide__ = True
        from executorch_go import _regression

        golden = self._next_golden(basename)
        session = _regression.session_of(self._located(program), self._located(data))
        results = _regression.results_of(session, method, _regression.as_list(inputs))
        if self._regenerate:
            _regression.write_golden(results, golden)
            return
        if not golden.exists():
            pytest.fail(f"there is no golden file {str(golden)!r}; run pytest with --pte-regen to write it")
        problems = _regression.compare_golden(results, golden, rtol, atol)
        if problems:
            heading = f"{session.program.name!r} differs from {str(golden)!r}:"
            pytest.fail("\n".join([heading, *problems, "If the change is intended, run pytest with --pte-regen."]))


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("executorch_go")
    group.addoption("--pte-regen", action="store_true", help="rewrite the golden files of pte_regression")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Collected(), _COLLECTED)


@pytest.fixture
def pte_regression(request: pytest.FixtureRequest) -> PteRegression:
    """Compares an exported program's outputs and gradients with a golden .safetensors file."""
    return PteRegression(request)
