"""The `pte_regression` fixture. pytest imports this in every run, so torch and Go wait until it is used.

It must also load in pytest 6, which lacks the names in the annotations.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from executorch_go._regression import golden_names
from executorch_go._regression.golden_names import TestId

if TYPE_CHECKING:
    from executorch_go._files.source import StrPath
    from executorch_go._trial import Runnable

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
    """A pytest fixture that compares a program's results with those stored in a golden file.

    Installing the package makes it available to every test, as the argument `pte_regression`. The golden file is
    `<test module>/<test name>.safetensors`, beside the test's own file, and `pytest --pte-regen` writes it.
    """

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._test_file = request.path if hasattr(request, "path") else Path(request.node.fspath)
        self._folder = self._test_file.with_suffix("")
        collected: Any = request.config.pluginmanager.get_plugin(_COLLECTED)
        neighbours = [_test_id(item) for item in collected.by_file.get(_file_id(request.node), [])]
        self._stem = golden_names.stem_for(_test_id(request.node), neighbours, self._folder)
        self._regenerate = request.config.getoption("pte_regen")
        self._checks = 0

    def _next_golden(self, basename: str | None) -> Path:
        self._checks += basename is None
        if basename:
            stem = golden_names.file_stem(basename)
        else:
            stem = f"{self._stem}.{self._checks}" if self._checks > 1 else self._stem
        return self._folder / f"{stem}{golden_names.SUFFIX}"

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
        program: Runnable,
        inputs: Any = (),
        data: Any = None,
        *,
        adapter: StrPath | None = None,
        method: str = "forward",
        basename: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        runtime: str = "executorch_go",
    ) -> None:
        """Runs a method, and fails the test unless its user outputs and gradients are those in the golden file.

        A missing golden file fails the test too. With `--pte-regen`, the file is written and nothing is compared.
        Random operators get a fixed seed.

        Args:
            program: The path or the contents of a `.pte` file, an export's folder, or a loaded `Model`,
                `ExecuTorchModule` or `TrainingModule`. A LoRA adapter's folder, as from `train`, stands for a float32
                export of its base with that adapter. A relative path is looked for in the working folder, and then
                beside the test.
            inputs: A sequence of the method's inputs, one tensor, or a mapping by the inputs' names. For a language
                model, a tokenizer's batch is enough: its tokens are then the labels too, except for padding.
            data: The program's data files, unless it is loaded already. They are looked for in the same places.
            adapter: Trained weights to run with, in any form that `Model.load_adapter` takes. It is looked for in the
                same places. A loaded `Model` keeps its own weights.
            method: The method to run.
            basename: The golden file's name without its extension. The default is the test's name, with a number from
                the second check of a test on.
            rtol: The relative tolerance. The default depends on the dtype.
            atol: The absolute tolerance. The default depends on the dtype and the expected values.
            runtime: `"executorch_go"`, or `"executorch"` to run on ExecuTorch's own kernels in a separate process,
                which needs the extra `delegates`.

        Raises:
            Error: If the program cannot be loaded or run, the golden file cannot be read or written, or ExecuTorch's
                runtime crashes.
            TypeError: If an input's name is unknown or missing, or the program takes no such data or adapter.
            ValueError: If the runtime is unknown.
        """
        __tracebackhide__ = True
        from executorch_go._regression import adapted, golden

        path = self._next_golden(basename)
        with adapted.program_of(*self._located([program, data, adapter]), runtime=runtime) as (ready, its_data):
            outcome = golden.outcome_of(ready, its_data, method, inputs, runtime)
            if self._regenerate:
                golden.write(outcome, path)
                return
            if not path.exists():
                pytest.fail(f"there is no golden file {str(path)!r}; run pytest with --pte-regen to write it")
            problems = golden.problems(outcome, path, rtol, atol)
        if problems:
            pytest.fail("\n".join([*problems, "If the change is intended, run pytest with --pte-regen."]))


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("executorch_go")
    group.addoption("--pte-regen", action="store_true", help="rewrite the golden files of pte_regression")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Collected(), _COLLECTED)


@pytest.fixture
def pte_regression(request: pytest.FixtureRequest) -> PteRegression:
    """Compares an exported program's outputs and gradients with a golden .safetensors file."""
    return PteRegression(request)
