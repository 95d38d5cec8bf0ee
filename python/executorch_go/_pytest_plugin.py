"""The `pte_regression` fixture. pytest imports this in every run, so torch and Go wait until it is used."""

import os
import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from executorch_go._regression import Subject

_LONGEST_NAME = 120


def _file_name(name: str) -> str:
    """Golden files are stored under these names, so this must never change."""
    plain = re.sub(r"[^A-Za-z0-9_.\[\]-]", "_", name)[:_LONGEST_NAME]
    # The checksum keeps apart names that differ only in what was replaced.
    return plain if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"


class PteRegression:
    """Compares a program's results with a golden file, in a folder named after the test's module."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._test_file = request.path
        self._test_name = request.node.nodeid.partition("::")[2].replace("::", ".")
        # pytest-xdist appends the group to the id, but not to the name.
        self._test_name = self._test_name[: self._test_name.rfind(request.node.name) + len(request.node.name)]
        self._regenerate = request.config.getoption("pte_regen")
        self._checks = 0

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
        program: "Subject",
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

        self._checks += basename is None
        name = _file_name(basename or self._test_name) + (
            f".{self._checks}" if self._checks > 1 and not basename else ""
        )
        golden = Path(self._test_file.with_suffix(""), f"{name}.safetensors")
        session = _regression.session_of(self._located(program), self._located(data))
        results = _regression.results_of(session, method, _regression.as_list(inputs))
        if self._regenerate:
            _regression.write_golden(results, golden)
        elif not golden.exists():
            pytest.fail(f"there is no golden file {str(golden)!r}; run pytest with --pte-regen to write it")
        elif problems := _regression.compare_golden(results, golden, rtol, atol):
            heading = f"{session.program.name!r} differs from {str(golden)!r}:"
            pytest.fail("\n".join([heading, *problems, "If the change is intended, run pytest with --pte-regen."]))


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("executorch_go")
    group.addoption("--pte-regen", action="store_true", help="rewrite the golden files of pte_regression")


@pytest.fixture
def pte_regression(request: pytest.FixtureRequest) -> PteRegression:
    """Compares an exported program's outputs and gradients with a golden .safetensors file."""
    return PteRegression(request)
