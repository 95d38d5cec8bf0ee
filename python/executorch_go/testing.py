"""Assertions for test suites of exported models."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from executorch_go._compare import mismatches, summary
from executorch_go._compat import bundled
from executorch_go._diff import comparison
from executorch_go._engine.session import Session
from executorch_go._engine.steps.modes import keeping_grad_mode
from executorch_go._errors import Code, Error
from executorch_go._files.loaders import DataPaths, source_of, sources_of
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Program
from executorch_go._files.source import StrPath
from executorch_go._native import go
from executorch_go._text import printable, quoted
from executorch_go._torch_private import tree_leaves, tree_structure, tree_unflatten, was_written
from executorch_go._trial import Runnable, as_list, results_of, session_of, with_fixed_seed

__all__ = ["BundledTestCase", "assert_matches_eager", "bundled_cases"]


def assert_matches_eager(
    program: Runnable,
    module: nn.Module,
    inputs: Sequence[Any],
    *,
    data: DataPaths = None,
    method: str = "forward",
    loss_index: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Asserts that a program computes the same outputs as the PyTorch module that it was exported from.

    For a joint graph, the gradients are compared too. Random operators get a fixed seed. The inputs, and the eager
    module's gradients and buffers, are left as they were.

    Args:
        program: The path or the contents of a `.pte` file, an export's folder, or a loaded `Model`, `ExecuTorchModule`
            or `TrainingModule`.
        module: The eager module, which is called as `module(*inputs)`.
        inputs: The inputs for both.
        data: The program's data files, unless it is loaded already.
        method: The program's method to run.
        loss_index: Which of the eager module's outputs is the loss to differentiate.
        rtol: The relative tolerance. The default depends on the dtype.
        atol: The absolute tolerance. The default depends on the dtype and the expected values.

    Raises:
        AssertionError: If a result differs, or the eager module lacks or has frozen a parameter that the program
            trains. The message names any weights that differ, and the results that differ most.
        Error: If the program cannot be loaded or run, or data is given for one that is loaded already.
    """
    __tracebackhide__ = True
    session, given = session_of(program, data), as_list(inputs)
    actual = results_of(session, method, given)
    declared = session.program.method(method)
    before = [
        x.detach().cpu() if isinstance(x, Tensor) else x for x in session.check_inputs(method, tree_leaves(given))
    ]
    after = [x.clone() if isinstance(x, Tensor) else x for x in before]

    named = dict(module.named_parameters(remove_duplicate=False))
    renamed = go.rename(list(declared.parameters), list(named))
    if unmatched := [name for name in declared.parameters if name not in renamed]:
        raise AssertionError(f"the eager module has no parameters {quoted(unmatched)}")
    parameters = [named[renamed[name]] for name in declared.parameters]
    frozen = [name for name, p in zip(declared.parameters, parameters, strict=True) if not p.requires_grad]
    if frozen:
        raise AssertionError(f"the program trains {quoted(frozen)}, which the eager module has frozen")

    def run_eager() -> tuple[list[Any], Sequence[Tensor]]:
        with torch.set_grad_enabled(declared.trains):
            outputs = tree_leaves(module(*tree_unflatten(after, tree_structure(given))))
            gradients = (
                torch.autograd.grad(outputs[loss_index], parameters, materialize_grads=True) if parameters else ()
            )
        return [x.detach().clone() if isinstance(x, Tensor) else x for x in outputs], gradients

    buffers = [(m, name, b, b.detach().clone()) for m in module.modules() for name, b in m.named_buffers(recurse=False)]
    try:
        devices = [parameter.device for parameter in named.values()]
        outputs, gradients = keeping_grad_mode(lambda: with_fixed_seed(run_eager, devices))
    finally:
        for owner, name, buffer, saved in buffers:
            buffer.detach().copy_(saved)
            setattr(owner, name, buffer)
    # A program returns the inputs that it mutates first.
    if len(outputs) < declared.user_outputs:
        outputs = [x for x in after if isinstance(x, Tensor) and was_written(x)] + outputs
    expected = {f"output.{position}": value for position, value in enumerate(outputs)}
    expected |= {f"grad.{name}": gradient for name, gradient in zip(declared.parameters, gradients, strict=True)}
    found = mismatches(actual, expected, rtol, atol)
    if found:
        lines = summary(found, len(actual | expected), "the eager module's")
        weights = named | dict(module.named_buffers(remove_duplicate=False))
        try:
            lines[:0] = _causes(session, method, weights)
        except Error as failure:
            lines.append(f"Their weights could not be compared: {failure}.")
        raise AssertionError("\n".join(lines))


def _causes(session: Session, name: str, eager: Mapping[str, Tensor]) -> Sequence[str]:
    """Compares the weights that the program names with the eager module's."""
    program = session.program
    method = program.method(name)
    names = list(dict.fromkeys([*method.parameters, *(value.name for value in method.attributes if value.constant)]))
    theirs = {ours: eager[other] for ours, other in go.rename(names, list(eager)).items()}
    old, new = comparison.subject([], live=theirs), comparison.subject(program, method, live=session.live_weights(name))
    return go.causes_against_eager(comparison.compare(old, new).handle)


@dataclasses.dataclass(frozen=True)
class BundledTestCase:
    """One test case of a bundled program, from `bundled_cases`. Its `str`, such as `forward-0`, suits a pytest id.

    Attributes:
        method: The name of the method that the case runs.
        index: The case's position among those of the method, counted from 0.
    """

    method: str
    index: int
    _program: Program = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return f"{printable(self.method)}-{self.index}"

    def check(self, *, rtol: float | None = None, atol: float | None = None) -> None:
        """Runs the case on a fresh module, and asserts that it gives the expected outputs.

        If the method has buffers, its earlier cases run first, so that the state is what the case expects.

        Args:
            rtol: The relative tolerance. The default depends on the dtype.
            atol: The absolute tolerance. The default depends on the dtype and the expected values.

        Raises:
            AssertionError: If an output is not the expected one.
            Error: If the method cannot be loaded or run.
        """
        __tracebackhide__ = True
        session = Session(self._program)
        cases = [case for case in self._program.cases if case.method == self.method]
        if session.runner(self.method).may_have_buffers:
            for earlier in cases[: self.index]:
                session.run(self.method, bundled.loaded(self._program, earlier.inputs))
        _, problems = bundled.run_case(session, cases[self.index], rtol, atol)
        if problems:
            raise AssertionError("\n".join([f"test case {self} of {self._program.name!r} failed:", *problems]))


def bundled_cases(path: StrPath | BytesLike, data: DataPaths = None) -> list[BundledTestCase]:
    """Lists the test cases that a bundled program carries.

    Use it as in `pytest.mark.parametrize("case", bundled_cases(path), ids=str)`, and call `case.check()` in the test.

    Args:
        path: The path or the contents of a `.bpte` file.
        data: The program's data files: a path, a loader or a list of them. A path may name a `.ptd` file, a
            `.safetensors` file or a checkpoint's folder.

    Raises:
        Error: If a file cannot be opened, or the bundle is invalid or has no test cases.
    """
    program = Program(source_of(path), sources_of(data), bundled=True)
    if not program.cases:
        raise Error(f"{program.name!r} has no test cases", Code.NOT_FOUND)
    counts = collections.Counter(case.method for case in program.cases)
    return [BundledTestCase(method, index, program) for method, count in counts.items() for index in range(count)]
