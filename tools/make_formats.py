"""Exports a small layer in the file formats of whichever ExecuTorch release is installed.

usage: make_formats.py OUT

Run it once in an environment of each release that tests/data/formats covers. The weights are counted out,
so the tests know every result without a stored one.
"""

import importlib.metadata
import inspect
import sys
from pathlib import Path

import torch
from executorch.exir import ExecutorchBackendConfig, to_edge


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
        self.bias = torch.nn.Parameter(torch.tensor([10.0, 20.0]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias).view(-1) * 2


def main() -> None:
    out, release = Path(sys.argv[1]), ".".join(importlib.metadata.version("executorch").split(".")[:2])
    variants = {"embedded": {}, "inline": {"extract_constant_segment": False}, "external": {"external_constants": True}}
    for name, options in variants.items():
        if not set(options) <= set(inspect.signature(ExecutorchBackendConfig).parameters):
            continue
        edge = to_edge(torch.export.export(Layer(), (torch.ones(1, 3),)))
        program = edge.to_executorch(ExecutorchBackendConfig(**options))
        (out / f"{name}_{release}.pte").write_bytes(program.buffer)
        if name == "external":
            program.write_tensor_data_to_file(str(out))
            (out / "_default_external_constant.ptd").rename(out / f"{name}_{release}.ptd")
            (out / f"bundle_{release}.bpte").write_bytes(bundled(program))


def bundled(program: object) -> bytes:
    """Its last test case expects a wrong value."""
    from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
    from executorch.devtools.bundled_program.core import BundledProgram
    from executorch.devtools.bundled_program.serialize import serialize_from_bundled_program_to_flatbuffer

    inputs = [torch.ones(1, 3), torch.zeros(1, 3), torch.zeros(1, 3)]
    expected = [Layer()(x).detach() for x in inputs]
    expected[-1][1] += 0.5
    cases = [MethodTestCase([x], [y]) for x, y in zip(inputs, expected, strict=True)]
    return bytes(
        serialize_from_bundled_program_to_flatbuffer(BundledProgram(program, [MethodTestSuite("forward", cases)]))
    )


if __name__ == "__main__":
    main()
