"""Replays a static plan on a GPU as one CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Replayer:
    """The first call runs normally, which warms the kernels up. The second is captured, and later ones replay it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._warm = False
        self._capturable = True
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._addresses: list[int] = []

    def __call__(
        self, run: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any], state: Sequence[Tensor]
    ) -> tuple[list[Any], bool]:
        """Returns the outputs, and whether they lie in the graph's memory, which the next call overwrites."""
        # A graph holds addresses, and `parameter.data = ...` changes one.
        if (addresses := [tensor.data_ptr() for tensor in state]) != self._addresses:
            self._graph, self._addresses = None, addresses
        with torch.cuda.device(self._device):
            if self._graph is None and self._warm and self._capturable:
                self._capture(run, inputs)
            if self._graph is None:
                outputs, self._warm = run(inputs), True
                return outputs, False
            for home, given in zip(self._inputs, inputs, strict=True):
                if isinstance(home, Tensor):
                    home.copy_(given)
            self._graph.replay()
        return self._outputs, True

    def _capture(self, run: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> None:
        self._inputs = [x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in inputs]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._outputs = run(self._inputs)
        except RuntimeError:
            # Some kernels wait for the host, which a graph cannot do. Capturing ran nothing, so no state changed.
            torch.cuda.set_stream(stream)
            self._capturable = False
        else:
            self._graph = graph
