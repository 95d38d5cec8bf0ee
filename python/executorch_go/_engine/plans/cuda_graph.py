"""Replays a static plan on a GPU as one CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from executorch_go import _fork
from executorch_go._errors import Code, Error

Run: TypeAlias = Callable[[Sequence[Any]], list[Any]]

# PyTorch allows one capture at a time in a process.
_capture_lock = _fork.ProcessLock()


class _Capture(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    inputs: list[Any]
    outputs: list[Any]


class Replayer:
    """The first call runs normally, which warms the kernels up. The second is captured, and later ones replay it."""

    def __init__(self, device: torch.device, where: str) -> None:
        self._device, self._where = device, where
        # The stream that the kernels were warmed up on. PyTorch's own stream for captures belongs to one GPU.
        self._stream: torch.cuda.Stream | None = None
        self._capture: _Capture | None = None
        self._places: list[tuple[int, tuple[int, ...]]] = []

    def __call__(self, run: Run, inputs: Sequence[Any], variables: Sequence[Tensor]) -> tuple[list[Any], bool]:
        """Returns the outputs, and whether they lie in the graph's memory, which the next call overwrites."""
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                # The user's own graph records the steps.
                return run(inputs), False
            if self._stream is None:
                return self._warm_up(run, inputs), False

            # A graph holds addresses, and `parameter.data = ...` changes one.
            places = [(tensor.data_ptr(), tensor.stride()) for tensor in variables]
            if places != self._places:
                self._capture, self._places = None, places
            if self._capture is None:
                self._capture = self._record(run, inputs, self._stream)
            for recorded, given in zip(self._capture.inputs, inputs, strict=True):
                if isinstance(recorded, Tensor):
                    recorded.copy_(given)
            self._capture.graph.replay()
            return self._capture.outputs, True

    def _warm_up(self, run: Run, inputs: Sequence[Any]) -> list[Any]:
        caller, side = torch.cuda.current_stream(self._device), torch.cuda.Stream(self._device)
        side.wait_stream(caller)
        try:
            torch.cuda.set_stream(side)
            outputs = run(inputs)
        finally:
            torch.cuda.set_stream(caller)
            caller.wait_stream(side)
        for output in outputs:
            if isinstance(output, Tensor):
                # Its memory belongs to the side stream, which must not reuse it while the caller's reads it.
                output.record_stream(caller)
        self._stream = side
        return outputs

    def _record(self, run: Run, inputs: Sequence[Any], stream: "torch.cuda.Stream") -> _Capture:
        recorded = [x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in inputs]
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        try:
            with _capture_lock.get(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = run(recorded)
        except RuntimeError as failure:
            raise Error(
                f"{self._where} could not be captured as a CUDA graph: {failure}. Load it without cuda_graphs",
                Code.NOT_SUPPORTED,
            ) from failure
        finally:
            # A capture that fails leaves its stream current.
            torch.cuda.set_stream(caller)
        return _Capture(graph, recorded, outputs)
