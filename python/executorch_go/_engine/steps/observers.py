"""Watches steps for torch.profiler, anomaly detection and ETDump. With all of them off, the loop is untouched."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from executorch_go import _torch_private
from executorch_go._engine.steps.binding import Block, Call, Function, name_of
from executorch_go._engine.steps.inner import WithInnerPlan
from executorch_go._errors import Code, Error
from executorch_go._files import store, tensors
from executorch_go._files.source import StrPath, wire_path
from executorch_go._native import go
from executorch_go._native.messages import DumpedRun, DumpedTensor, ETDump, Step, Timing
from executorch_go._text import quoted

_WHOLE_CALL = -1
_DEBUG_ALIGNMENT = 64
_COMPUTING_KINDS = ("operator", "kernel")
_BOOKKEEPING_KINDS = ("part", "list", "move")


def tensors_in(value: object) -> list[Tensor]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Tensor)]


class Recorder:
    """Collects the events of an ETDump, and results too if it has a debug buffer."""

    # Whether each call should also show it the steps that otherwise run once, at load.
    watches_setup = False

    def __init__(self, debug_buffer_size: int) -> None:
        self._capacity = debug_buffer_size
        self._needed = 0
        self._buffer = bytearray()
        self._runs: list[DumpedRun] = []

    def call(self, work: Callable[[], list[Any]]) -> list[Any]:
        self._runs.append(DumpedRun(timings=[], tensors=[]))
        outputs: list[Any] = self.timed(work, "Method::execute", _WHOLE_CALL)
        self.results(outputs, _WHOLE_CALL)
        return outputs

    def timed(self, work: Callable[[], Any], name: str, instruction: int) -> Any:
        start = time.perf_counter_ns()
        result = work()
        self._runs[-1].timings.append(Timing(name, instruction, start, end=time.perf_counter_ns()))
        return result

    def results(self, value: object, instruction: int) -> None:
        if not self._capacity:
            return
        for tensor in tensors_in(value):
            offset = self._needed + -self._needed % _DEBUG_ALIGNMENT
            self._needed = offset + tensor.nbytes
            if self._needed <= self._capacity:
                self._buffer += bytes(offset - len(self._buffer)) + tensors.bytes_under(tensor.cpu().contiguous()).data
                dumped = DumpedTensor(instruction, tensors.name_of(tensor.dtype), list(tensor.shape), offset)
                self._runs[-1].tensors.append(dumped)

    def write(self, path: StrPath, debug_buffer_path: StrPath | None) -> None:
        """Writes what was recorded, and starts afresh."""
        if debug_buffer_path is None:
            go.write_etdump(ETDump(wire_path(path), [DumpedRun(run.timings, tensors=[]) for run in self._runs]))
        elif self._needed > self._capacity:
            raise Error(
                f"the debug buffer holds {self._capacity} bytes, and the results need {self._needed}; load with a "
                "larger debug_buffer_size, or write the ETDump without a debug buffer",
                Code.MEMORY_ALLOCATION_FAILED,
            )
        else:
            go.write_etdump(ETDump(wire_path(path), self._runs))
            store.write_bytes(self._buffer, debug_buffer_path)
        self._runs = []
        self._buffer = bytearray()
        self._needed = 0


def profiling() -> bool:
    return _torch_private.is_profiling()


def seeking_nan() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def watched(blocks: list[Block], weight_names: Mapping[int, str], recorder: Recorder | None) -> list[Block]:
    """The same calls, wrapped for the observers that are on."""
    checks_nan, profiles = seeking_nan(), profiling()

    def watch(call: Call) -> Call:
        function, step = call.function, call.step
        if step.kind in _BOOKKEEPING_KINDS:
            return call
        if recorder and (step.operator or step.kernel):
            function = functools.partial(_recorded, recorder, step, function)
        if checks_nan and isinstance(call.function, WithInnerPlan):
            function = call.function.watched(functools.partial(watched, recorder=None))
        # What `empty` returns is not a value yet.
        if checks_nan and step.kind in _COMPUTING_KINDS and "empty" not in step.operator:
            function = functools.partial(_nan_checked, weight_names, step, function)
        if profiles:
            function = functools.partial(_profiled, step, function)
        return dataclasses.replace(call, function=function)

    return [dataclasses.replace(block, calls=[watch(call) for call in block.calls]) for block in blocks]


def _label(step: Step) -> str:
    return name_of(step).rpartition("::")[2]


def _profiled(step: Step, function: Function, *arguments: object) -> object:
    with torch.profiler.record_function(f"executorch_go::{_label(step)}"):
        return function(*arguments)


def _recorded(recorder: Recorder, step: Step, function: Function, *arguments: object) -> object:
    result = recorder.timed(lambda: function(*arguments), f"native_call_{_label(step)}", step.instruction)
    if step.kind in _COMPUTING_KINDS:
        recorder.results(result, step.instruction)
    return result


def _nan_checked(weight_names: Mapping[int, str], step: Step, function: Function, *arguments: object) -> object:
    result = function(*arguments)
    written = [arguments[position] for position in step.writes]
    for tensor in tensors_in(result) + tensors_in(written):
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.isnan().any():
            names = [weight_names[slot] for slot in step.args if slot in weight_names]
            raise ValueError("it made a NaN" + (f"; the weights among its inputs are {quoted(names)}" if names else ""))
    return result
