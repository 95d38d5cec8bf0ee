"""The stored programs, with eager PyTorch's results."""

import pytest
import torch
from support import FORMATS, PROGRAMS, calls, files, replay

import executorch_go as eg


@pytest.fixture(params=sorted(folder.name for folder in PROGRAMS.iterdir()))
def name(request):
    if request.param.startswith("delegated"):
        request.getfixturevalue("exporter")
    return request.param


def test_from_files(name):
    replay(eg._load_for_executorch(*files(name)), calls(name))


def test_without_passes(name, monkeypatch):
    monkeypatch.setenv("EXECUTORCH_GO_PASSES", "0")
    replay(eg._load_for_executorch(*files(name)), calls(name))


def test_from_misaligned_buffers(name):
    program, data = files(name)
    views = [memoryview(b"x" + path.read_bytes() + bytes(37))[1:] for path in (program, *data)]
    replay(eg._load_for_executorch_from_buffer(views[0], views[1:]), calls(name))


class ByMethod:
    def __init__(self, program):
        self.program = program

    def run_method(self, name, inputs):
        return self.program.load_method(name).execute(inputs)


def test_through_the_runtime(name):
    program, data = files(name)
    replay(ByMethod(eg.runtime.Runtime.get().load_program(program, data_path=data)), calls(name))


@pytest.mark.parametrize("program", sorted(FORMATS.glob("*.pte")), ids=lambda path: path.stem)
def test_files_of_each_release(program):
    data = [path for path in [program.with_suffix(".ptd")] if path.exists()]
    assert eg._load_for_executorch(program, data)(torch.ones(1, 3))[0].tolist() == [26, 64]


def test_the_old_formats_are_among_them():
    assert (FORMATS / "embedded_0.4.pte").read_bytes()[8:16] == b"eh00\x18\0\0\0"
    assert any(path.read_bytes()[8:12] != b"eh00" for path in FORMATS.glob("inline_*.pte"))
    assert (FORMATS / "external_0.6.ptd").exists()


def test_what_this_package_stored_still_opens():
    stored = eg.load_ptd(FORMATS / "ours_1.ptd")
    assert stored["weight"].tolist() == stored["twin"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert stored["half"].dtype is torch.bfloat16 and stored["half"].item() == 1.5
    assert stored["blob"] == b"opaque"
