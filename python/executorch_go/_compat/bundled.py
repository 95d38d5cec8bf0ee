"""Programs that carry their own test cases."""

from collections.abc import Sequence
from typing import Any

from executorch_go._compare import difference
from executorch_go._compat.module import ExecuTorchModule, open_module
from executorch_go._engine.session import Session
from executorch_go._errors import BadTypeError, Error, type_name
from executorch_go._files.loaders import DataPaths, sources_of, whole_number
from executorch_go._files.memory import BytesLike
from executorch_go._files.program import Program, output_names
from executorch_go._files.source import BufferSource
from executorch_go._native.messages import BundledCase, Value


def loaded(program: Program, values: Sequence[Value]) -> list[Any]:
    entries = [program.entry_of(value) if value.stored else None for value in values]
    return [entry.tensor() if entry else value.literal for value, entry in zip(values, entries, strict=True)]


def run_case(
    session: Session, case: BundledCase, rtol: float | None, atol: float | None
) -> tuple[list[Any], list[str]]:
    """Returns the outputs and how they differ. A case may expect only the first outputs, such as a loss."""
    program = session.program
    outputs = session.run(case.method, loaded(program, case.inputs))
    if len(case.expected) > len(outputs):
        return outputs, [f"it expects {len(case.expected)} outputs, and the method has {len(outputs)}"]
    names = output_names(program.method(case.method))
    pairs = zip(names, outputs, loaded(program, case.expected), strict=False)
    lines = {name: difference(got, want, rtol, atol) for name, got, want in pairs}
    return outputs, [f"{name!r}: {line}" for name, line in lines.items() if line]


class BundledModule:
    def __init__(self, program: Program) -> None:
        self._session = Session(program)

    def verify_result_with_bundled_expected_output(
        self, method_name: str, testset_idx: int, rtol: float = 1e-5, atol: float = 1e-8
    ) -> list[Any]:
        """Runs one test case and returns its outputs, or raises if they are not the expected ones."""
        program = self._session.program
        cases = [case for case in program.cases if case.method == program.method(method_name).name]
        if not 0 <= whole_number(testset_idx, "testset_idx") < len(cases):
            raise Error(f"method {method_name!r} has no test case {testset_idx}: it has {len(cases)}")
        outputs, problems = run_case(self._session, cases[testset_idx], rtol, atol)
        if problems:
            raise Error("\n".join([f"test case {testset_idx} of method {method_name!r} failed:", *problems]))
        return outputs


def _one_of(data_map_buffer: object, data_path: object) -> object:
    if data_map_buffer is not None and data_path is not None:
        raise BadTypeError("give data_map_buffer or data_path, not both")
    return data_path if data_map_buffer is None else data_map_buffer


def _load_bundled_program_from_buffer(
    buffer: BytesLike,
    non_const_pool_size: int = 16384,
    *,
    data_map_buffer: BytesLike | None = None,
    data_path: DataPaths = None,
) -> BundledModule:
    """`non_const_pool_size` is unused, as in ExecuTorch."""
    return BundledModule(Program(BufferSource(buffer), sources_of(_one_of(data_map_buffer, data_path)), bundled=True))


def _load_for_executorch_from_bundled_program(
    ptr: BundledModule,
    data_map_buffer: BytesLike | DataPaths = None,
    enable_etdump: bool = False,
    debug_buffer_size: int = 0,
    *,
    data_path: DataPaths = None,
) -> ExecuTorchModule:
    """The second argument may be buffers or paths. Without it, the bundle's own data is used."""
    if not isinstance(ptr, BundledModule):
        raise BadTypeError(f"expected a BundledModule, not {type_name(ptr)}")
    program, data = ptr._session.program, _one_of(data_map_buffer, data_path)
    return open_module(
        program.source, program.data if data is None else data, enable_etdump, debug_buffer_size, bundled=True
    )
