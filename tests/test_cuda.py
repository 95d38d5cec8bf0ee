"""GPUs. Without one, the order of CUDA's calls is checked against a stand-in for torch.cuda."""

import contextlib
import types

import pytest
import torch
from make_programs import Fn, R, infer
from support import PROGRAMS, calls, files, inputs

import executorch_go as eg
from executorch_go import _planning, _trial
from executorch_go._engine.plans import cuda_graph
from executorch_go._files.loaders import source_of, sources_of
from executorch_go._files.program import Program

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SECOND_GPU = torch.device("cuda:1")


class FakeCuda:
    """Notes on which stream work runs, and whether it is captured."""

    def __init__(self):
        self.caller = self.current = self.Stream(SECOND_GPU)
        self.capturing, self.replays = False, 0

    def Stream(self, device):
        return types.SimpleNamespace(device=device, identity=object(), wait_stream=lambda other: None)

    def CUDAGraph(self):
        return types.SimpleNamespace(replay=lambda: setattr(self, "replays", self.replays + 1))

    def device(self, device):
        return contextlib.nullcontext()

    def current_stream(self, device):
        return self.current

    def set_stream(self, stream):
        self.current = stream

    def is_current_stream_capturing(self):
        return self.capturing

    @contextlib.contextmanager
    def graph(self, graph, stream, capture_error_mode):
        assert cuda_graph._capture_lock.get()._is_owned()
        self.current, self.capturing = stream, True
        try:
            yield
        finally:
            self.capturing = False


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(cuda_graph, "torch", types.SimpleNamespace(cuda=fake))
    return fake


def test_warm_up_and_capture_share_a_side_stream_of_the_device(cuda):
    replayer, runs = cuda_graph.Replayer(SECOND_GPU, "it"), []
    weight = torch.ones(2)
    for _ in range(4):
        replayer(lambda _: runs.append((cuda.current, cuda.capturing)) or [], [], [weight])
        assert cuda.current is cuda.caller
    side = runs[0][0]
    assert runs == [(side, False), (side, True)] and side != cuda.caller and side.device == SECOND_GPU
    assert cuda.replays == 3
    replayer(lambda _: runs.append("again") or [], [], [weight.clone()])
    assert runs[-1] == "again"


def test_nothing_is_captured_inside_the_users_capture(cuda):
    replayer, cuda.capturing = cuda_graph.Replayer(SECOND_GPU, "it"), True
    for _ in range(3):
        assert replayer(lambda _: [cuda.current], [], []) == ([cuda.caller], False)


def test_a_failed_capture_is_an_error(cuda):
    def run(_):
        if cuda.capturing:
            raise RuntimeError("not permitted when stream is capturing")
        return []

    replayer = cuda_graph.Replayer(SECOND_GPU, "it")
    replayer(run, [], [])
    for _ in range(2):
        with pytest.raises(eg.Error, match=r"not permitted.*without cuda_graphs"):
            replayer(run, [], [])
    assert cuda.current is cuda.caller and not cuda.replays


def test_static_plans_read_nothing_on_the_host():
    """A tensor on the meta device has no values to read."""
    static = set()
    for name in {folder.name for folder in PROGRAMS.iterdir()} - {"delegated_xnnpack", "view_of_map_operand"}:
        path, data = files(name)
        program, call = Program(source_of(path), sources_of(data)), calls(name)[0]
        method = program.method(call["method"])
        if program.plan(method, _planning.options_for([method])).static:
            static.add(name)
            eg.load(path, data, device="meta").run_method(call["method"], call["inputs"])
    assert "phi3_lora" in static and "train_conv_maxpool" not in static


def test_the_regression_seed_covers_the_models_gpu(monkeypatch):
    generators = torch.Generator().manual_seed(5), torch.Generator().manual_seed(5)
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    seeds = lambda: [generator.initial_seed() for generator in generators]  # noqa: E731
    assert _trial.with_fixed_seed(seeds, [SECOND_GPU]) == [5, 0] and seeds() == [5, 5]


@needs_gpu
@pytest.mark.parametrize("name", ["phi3_lora_split", "train_with_mutated_buffer", "train_conv_maxpool"])
def test_cuda_follows_the_cpu(name):
    """Five steps pass through warm-up, capture and replay of a CUDA graph."""
    last_gpu = f"cuda:{torch.cuda.device_count() - 1}"
    models = [
        eg.load(*files(name)),
        eg.load(*files(name), device="cuda"),
        eg.load(*files(name), device=last_gpu, cuda_graphs=True),
        eg.load(*files(name), cuda_graphs=True).to("cuda"),
    ]
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            model(*calls(name)[step % 2]["inputs"]).backward()
            optimizer.step()
            optimizer.zero_grad()
    for model in models[1:]:
        torch.testing.assert_close(model.state_dict(), models[0].state_dict(), rtol=1e-3, atol=1e-3, check_device=False)


@needs_gpu
def test_capture_is_opt_in(monkeypatch):
    monkeypatch.delattr(torch.cuda, "CUDAGraph")
    model = eg.load(*files("phi3_lora_split"), device="cuda")
    assert len({model(*inputs("phi3_lora_split")).item() for _ in range(3)}) == 1


@needs_gpu
def test_random_results_repeat_on_a_gpu():
    model = eg.load(infer(Fn(lambda s, x: x + torch.rand(8)), (R(8),))[0].buffer, device="cuda")
    first, second = (_trial.results_of(model._session, "forward", [torch.zeros(8)]) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
