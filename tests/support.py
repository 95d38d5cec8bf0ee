"""What several test files share."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import executorch_go

ROOT = Path(__file__).parents[1]
PROGRAMS, FORMATS = ROOT / "tests/data/programs", ROOT / "tests/data/formats"
TOLERANCE = {torch.bfloat16: 5e-2, torch.float16: 5e-3}


def files(name, into=None):
    """The program and data paths of a stored case, or of a writable copy of it."""
    folder = shutil.copytree(PROGRAMS / name, into / name) if into else PROGRAMS / name
    return folder / "model.pte", sorted(folder.glob("*.ptd"))


def calls(name):
    return torch.load(PROGRAMS / name / "calls.pt", weights_only=True)


def inputs(name):
    return calls(name)[0]["inputs"]


def assert_same(actual, expected):
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif not isinstance(expected, torch.Tensor):
        assert type(actual) is type(expected) and actual == expected
    elif expected.is_floating_point() and expected.itemsize > 1:
        tolerance, finite = TOLERANCE.get(expected.dtype, 1e-4), expected.detach()[expected.isfinite()].abs()
        scale = float(finite.max()) if finite.numel() else 0.0
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale + 1e-6, equal_nan=True)
    else:
        torch.testing.assert_close(actual, expected)


def replay(module, recorded):
    """Every result is overwritten before the next call, which must not notice."""
    for call in recorded:
        if call["outputs"] is None:
            with pytest.raises(executorch_go.Error):
                module.run_method(call["method"], call["inputs"])
            continue
        outputs = module.run_method(call["method"], call["inputs"])
        assert len(outputs) == len(call["outputs"])
        for actual, expected in zip(outputs, call["outputs"], strict=True):
            assert_same(actual, expected)
            if isinstance(actual, torch.Tensor):
                actual.fill_(1)


def data_of(program):
    return [bytes(data) for data in program._tensor_data.values()]


def check_export(made):
    """Runs what make_programs.infer or train returned."""
    program, recorded = made
    module = executorch_go._load_for_executorch_from_buffer(program.buffer, data_of(program))
    replay(module, recorded)
    return module


def run_isolated(code, *arguments, timeout=300):
    """Runs code that could crash or hang in a process of its own, with caps on time and memory."""
    prelude = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
sys.path[:0] = {[str(ROOT / "tests"), str(ROOT / "tools")]!r}
"""
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def without_gradients(model, *given):
    """A spawned process can run only what it can import."""
    with torch.no_grad():
        return model(*given).item()
