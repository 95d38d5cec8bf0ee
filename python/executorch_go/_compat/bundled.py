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
from executorch_go._native.values import literal_of


def loaded(program: Program, values: Sequence[Value]) -> list[Any]:
    entries = [program.entry_of(value) if value.stored else None for value in values]
    return [entry.tensor() if entry else literal_of(value) for value, entry in zip(values, entries, strict=True)]


def run_case(
    session: Session, case: BundledCase, rtol: float | None, atol: float | None
) -> tuple[list[Any], list[str]]:
    """Returns the outputs and how they differ. A case may expect only the first outputs, such as a loss."""
    program = session.program
    outputs = session.run(case.method, loaded(program, case.inputs))
    if outputs and not case.expected:
        return outputs, ["it expects no outputs, so it can check nothing; bundle it with expected_outputs"]
    if len(case.expected) > len(outputs):
        return outputs, [f"it expects {len(case.expected)} outputs, and the method has {len(outputs)}"]
    names = output_names(program.method(case.method))
    pairs = zip(names, outputs, loaded(program, case.expected), strict=False)
    lines = {name: difference(got, want, rtol, atol) for name, got, want in pairs}
    return outputs, [f"{name!r}: {line}" for name, line in lines.items() if line]


class BundledModule:
    """A program together with its test cases, from a `.bpte` file.

    `_load_bundled_program_from_buffer` makes one.
    """

    def __init__(self, program: Program) -> None:
        self._session = Session(program)

    def verify_result_with_bundled_expected_output(
        self, method_name: str, testset_idx: int, rtol: float = 1e-5, atol: float = 1e-8
    ) -> list[Any]:
        """Runs one test case, and compares its outputs with the expected ones.

        A case may expect only the first outputs, such as a loss. Buffers keep their values from one case to the next.

        Args:
            method_name: The method that the case belongs to.
            testset_idx: The case's position among those of the method, counted from 0.
            rtol: The relative tolerance.
            atol: The absolute tolerance.

        Returns:
            All of the method's outputs.

        Raises:
            Error: If there is no such method or case, the method cannot run, or an output is not the expected one.
        """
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
    """Loads a bundled program, which carries its own test cases, from memory.

    Args:
        buffer: The contents of a `.bpte` file. They are not copied, so do not change them afterwards.
        non_const_pool_size: Accepted for compatibility, and not used.
        data_map_buffer: The contents of the program's data file.
        data_path: The program's data files, in place of `data_map_buffer`.

    Raises:
        Error: If the buffer is not a valid bundled program, or a data file cannot be opened.
        TypeError: If the buffer is not bytes-like, or both `data_map_buffer` and `data_path` are given.
    """
    return BundledModule(Program(BufferSource(buffer), sources_of(_one_of(data_map_buffer, data_path)), bundled=True))


def _load_for_executorch_from_bundled_program(
    ptr: BundledModule,
    data_map_buffer: BytesLike | DataPaths = None,
    enable_etdump: bool = False,
    debug_buffer_size: int = 0,
    *,
    data_path: DataPaths = None,
) -> ExecuTorchModule:
    """Makes a module that runs the program inside a bundle.

    The module has buffers of its own, so running it does not affect the bundle's test cases.

    Args:
        ptr: The bundle, from `_load_bundled_program_from_buffer`.
        data_map_buffer: The program's data files, as buffers or paths. By default, the data that the bundle was loaded
            with is used.
        enable_etdump: Whether to record the time of each operator, for `write_etdump_result_to_file`. Operators are
            then not fused, so calls are slower.
        debug_buffer_size: The most bytes of operators' results to record as well. It has an effect only with
            `enable_etdump`.
        data_path: The program's data files, in place of `data_map_buffer`.

    Raises:
        Error: If a data file cannot be opened.
        TypeError: If `ptr` is not a `BundledModule`, both `data_map_buffer` and `data_path` are given, or
            `debug_buffer_size` is negative.
    """
    if not isinstance(ptr, BundledModule):
        raise BadTypeError(f"expected a BundledModule, not {type_name(ptr)}")
    program, data = ptr._session.program, _one_of(data_map_buffer, data_path)
    return open_module(
        program.source, program.data if data is None else data, enable_etdump, debug_buffer_size, bundled=True
    )
