"""Watches steps for torch.profiler, anomaly detection and ETDump. With all of them off, the loop is untouched."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from executorch_go import _native
from executorch_go._engine.binding import Block, Function, WireStep, name_of
from executorch_go._errors import Code, Error
from executorch_go._files import store, tensors
from executorch_go._files.source import StrPath, wire_path
from executorch_go._text import quoted

_WHOLE_CALL = -1
_DEBUG_ALIGNMENT = 64


def _tensors_in(value: object) -> list[Tensor]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Tensor)]


class Recorder:
    """Collects the events of an ETDump, and results too if it has a debug buffer."""

    def __init__(self, debug_buffer_size: int) -> None:
        self._capacity, self._needed = debug_buffer_size, 0
        self._buffer = bytearray()
        self._runs: list[dict[str, list[dict[str, Any]]]] = []

    def call(self, work: Callable[[], list[Any]]) -> list[Any]:
        self._runs.append({"timings": [], "tensors": []})
        outputs: list[Any] = self.timed(work, "Method::execute", _WHOLE_CALL)
        self.results(outputs)
        return outputs

    def timed(self, work: Callable[[], Any], name: str, instruction: int) -> Any:
        start = time.perf_counter_ns()
        result = work()
        event = {"name": name, "instruction": instruction, "start": start, "end": time.perf_counter_ns()}
        self._runs[-1]["timings"].append(event)
        return result

    def results(self, value: object, instruction: int = _WHOLE_CALL) -> None:
        for tensor in _tensors_in(value) if self._capacity else ():
            offset = self._needed + -self._needed % _DEBUG_ALIGNMENT
            self._needed = offset + tensor.nbytes
            if self._needed <= self._capacity:
                self._buffer += bytes(offset - len(self._buffer)) + tensors.bytes_under(tensor.cpu().contiguous()).data
                dtype = str(tensor.dtype).removeprefix("torch.")
                event = {"instruction": instruction, "dtype": dtype, "sizes": list(tensor.shape), "offset": offset}
                self._runs[-1]["tensors"].append(event)

    def write(self, path: StrPath, debug_buffer_path: StrPath | None) -> None:
        """Writes what was recorded, and starts afresh."""
        if debug_buffer_path is not None and self._needed > self._capacity:
            raise Error(
                f"the debug buffer holds {self._capacity} bytes, and the results need {self._needed}; load with a "
                "larger debug_buffer_size, or write the ETDump without a debug buffer",
                Code.MEMORY_ALLOCATION_FAILED,
            )
        runs = self._runs if debug_buffer_path is not None else [{"timings": run["timings"]} for run in self._runs]
        _native.call("WriteETDump", _native.request(path=wire_path(path), runs=runs))
        if debug_buffer_path is not None:
            store.write_bytes(self._buffer, debug_buffer_path)
        self._runs, self._buffer, self._needed = [], bytearray(), 0


def profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def seeking_nan() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def watched(blocks: list[Block], weights: Sequence[str], recorder: Recorder | None) -> list[Block]:
    """The same steps, wrapped for the observers that are on. `weights` has a name, or "", for each slot."""
    wrappers = [_recorded(recorder)] if recorder else []
    if seeking_nan():
        wrappers.append(_nan_checked(weights))
    if profiling():
        wrappers.append(_profiled)

    def wrap(function: Function, step: WireStep) -> Function:
        for wrapper in wrappers if step["kind"] not in ("part", "list", "move") else ():
            function = wrapper(function, step)
        return function

    return [block._replace(steps=[(wrap(s[0], s[5]), *s[1:]) for s in block.steps]) for block in blocks]


def _label(step: WireStep) -> str:
    return name_of(step).rpartition("::")[2]


def _profiled(function: Function, step: WireStep) -> Function:
    def call(*arguments: object) -> object:
        with torch.profiler.record_function(f"executorch_go::{_label(step)}"):
            return function(*arguments)

    return call


def _recorded(recorder: Recorder) -> Function:
    def wrap(function: Function, step: WireStep) -> Function:
        def call(*arguments: object) -> object:
            result = recorder.timed(lambda: function(*arguments), f"native_call_{_label(step)}", step["instruction"])
            if step["kind"] == "operator":
                recorder.results(result, step["instruction"])
            return result

        return call if "operator" in step else function

    return wrap


def _nan_checked(weights: Sequence[str]) -> Function:
    def wrap(function: Function, step: WireStep) -> Function:
        def call(*arguments: object) -> object:
            result = function(*arguments)
            written = [arguments[position] for position in step.get("writes", ())]
            if any(
                (t.is_floating_point() or t.is_complex()) and t.isnan().any()
                for t in _tensors_in(result) + _tensors_in(written)
            ):
                names = [weights[slot] for slot in step.get("args", ()) if weights[slot]]
                raise ValueError(
                    "it made a NaN" + (f"; the weights among its inputs are {quoted(names)}" if names else "")
                )
            return result

        # What `empty` returns is not a value yet.
        return call if step["kind"] == "operator" and "empty" not in step["operator"] else function

    return wrap
