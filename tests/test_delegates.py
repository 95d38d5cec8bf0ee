import copy
import pickle
import shutil
import sys

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from make_programs import Fn, R, infer, loose
from support import ROOT, assert_same, calls, files, run_isolated
from torch import nn
from torch.export.experimental import _export_forward_backward

import executorch_go as eg
from executorch_go._cli import main
from executorch_go._engine.delegates import delegated_runner

LLM = ROOT / "tests/data/llms/export_llm_xnnpack.pte"


def test_our_input_checks_and_conversions_apply():
    module, call = eg._load_for_executorch(*files("delegated_xnnpack")), calls("delegated_xnnpack")[0]
    x = call["inputs"][0]
    with pytest.raises(eg.Error, match=r"input 0 must be float32\[2, 4\]"):
        module(x.double())
    for given in (x.t().contiguous().t(), x.numpy(), nn.Parameter(x)):
        assert_same(module(given), call["outputs"])
    assert_same(eg.load(*files("delegated_xnnpack"))(x), call["outputs"][0])


@pytest.fixture
def split(kept_export, tmp_path):
    """A copy of a program whose delegate has its weights in a.ptd and b.ptd, and a call of it."""

    def make():
        model, x = Fn(lambda s, x: s.b(s.a(x)), a=nn.Linear(4, 5), b=nn.Linear(5, 3)), R(2, 4)
        tagged = torch.export.export(model, (x,)).module()
        delegate_external_constants_pass_unlifted(tagged, lambda node: node.name[0])
        edge = to_edge_transform_and_lower(torch.export.export(tagged, (x,)), partitioner=[XnnpackPartitioner()])
        return edge.to_executorch(), [{"method": "forward", "inputs": [x], "outputs": [model(x).detach()]}]

    folder = shutil.copytree(kept_export("split", make), tmp_path / "split")
    return folder / "model.pte", [folder / "a.ptd", folder / "b.ptd"], torch.load(folder / "calls.pt")[0]


def test_weights_in_several_data_files(split):
    program, data, call = split
    buffers = [path.read_bytes() for path in data]
    assert_same(eg._load_for_executorch_from_buffer(program.read_bytes(), buffers)(call["inputs"]), call["outputs"])
    assert_same(eg._load_program(program, data_path=data).load_method("forward")(call["inputs"]), call["outputs"])


def test_the_keys_of_a_delegate_are_checked_at_load(split, tmp_path, capsys):
    program, data, _ = split
    needed = {key["name"]: key["bytes"] for key in eg.inspect(program)["methods"][0]["keys_needed"]}
    assert needed == {key: len(bytes(value)) for key, value in eg.load_ptd(data).items()} and len(needed) == 4
    with pytest.raises(eg.Error, match="none was given"):
        eg.load(program)
    with pytest.raises(eg.Error, match="2 of the 4 keys that its delegates need are in none of the data files"):
        eg.load(program, data[0])
    eg.save_ptd(dict.fromkeys(eg.load_ptd(data[1]), b"short"), tmp_path / "short.ptd")
    with pytest.raises(eg.Error, match="should have 60 bytes, but has 5"):
        eg.load(program, [data[0], tmp_path / "short.ptd"])
    assert [main(["verify", str(program), *map(str, data[:count])]) for count in range(3)] == [1, 1, 0]
    assert "2 of the 4 keys" in capsys.readouterr().out


def test_weights_that_a_delegate_holds_are_neither_swapped_nor_saved_over(split, tmp_path):
    program, data, _ = split
    eg.save_ptd({"a.weight": R(5, 4)}, tmp_path / "other.ptd")
    with pytest.raises(eg.Error, match="delegates hold their weights under no names"):
        eg.load(program, data).load_adapter(tmp_path / "other.ptd")
    with pytest.raises(eg.Error, match="delegates hold their weights under no names"):
        eg.load(*files("phi3_lora_split")).save(data[0], target=program)


def test_the_runtime_gets_the_files_that_were_loaded(split, tmp_path):
    program, data, call = split
    merged = tmp_path / "merged.ptd"
    eg.save_ptd(eg.load_ptd(data), merged)
    lazy, running = eg._load_for_executorch(program, merged), eg.load(program, merged)
    eg.save_ptd({key: bytes(len(bytes(value))) for key, value in eg.load_ptd(data).items()}, merged)
    assert_same(lazy(call["inputs"]), call["outputs"])
    assert_same([running(*call["inputs"])], call["outputs"])
    program.write_bytes(b"")
    with pytest.raises(eg.Error, match="changed since it was loaded"):
        running(*call["inputs"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_private_copy_of_the_files_is_kept(split, tmp_path):
    program, data, _ = split
    eg.save_ptd({"ballast": torch.arange(2**23)}, tmp_path / "ballast.ptd")
    grown = run_isolated(
        """
        import torch, executorch_go as eg
        private = lambda: next(int(line.split()[1]) for line in open("/proc/self/status") if "RssAnon" in line)
        eg.load(sys.argv[1], sys.argv[2:4])(torch.ones(2, 4))
        before = private()
        model = eg.load(sys.argv[1], sys.argv[2:])
        model(torch.ones(2, 4))
        print((private() - before) // 1024)
        """,
        program,
        *data,
        tmp_path / "ballast.ptd",
    )
    assert int(grown) < 32


def token(model, number, position):
    return model(torch.tensor([[number]]), torch.tensor([position]))


def test_a_backend_that_may_hide_state_is_not_copied_after_a_call(monkeypatch):
    model, given = eg.load(*files("delegated_xnnpack")), calls("delegated_xnnpack")[0]["inputs"]
    expected = model(*given)
    assert_same(copy.deepcopy(model)(*given), expected)
    monkeypatch.setattr(delegated_runner, "_STATELESS_BACKENDS", frozenset())
    model(*given)
    with pytest.raises(eg.Error, match="cannot be copied or pickled"):
        copy.deepcopy(model)
    model.reset_state()
    assert_same(copy.deepcopy(model)(*given), expected)


def test_state_is_reset_and_never_copied_in_silence():
    model = eg.load(LLM)
    fresh = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    on_empty_cache = token(model, 5, 1)
    token(model, 7, 0)
    assert not torch.equal(token(model, 5, 1), on_empty_cache)
    for take in (copy.deepcopy, pickle.dumps):
        with pytest.raises(eg.Error, match="cannot be copied or pickled"):
            take(model)
    with pytest.raises(eg.Error, match="no state dict"):
        nn.Sequential(model).state_dict()
    model.reset_state()
    for each in (copy.deepcopy(model), model, *fresh):
        assert torch.equal(token(each, 5, 1), on_empty_cache)


def test_a_program_without_state_is_copied_at_any_time():
    model, x = eg.load(*files("delegated_xnnpack")), R(2, 4)
    expected = model(x)
    assert torch.equal(copy.deepcopy(model)(x), expected) and model.state_dict() == {}


def test_a_failure_has_the_runtimes_words_and_no_idle_advice(kept_export, capfd):
    def make():
        model = Fn(lambda s, at: s.net(s.table(at)), table=nn.Embedding(5, 4), net=nn.Linear(4, 3))
        return infer(model, (torch.tensor([1]),), lower=[XnnpackPartitioner()])

    model = eg.load(kept_export("lookup", make) / "model.pte")
    capfd.readouterr()
    with pytest.raises(eg.Error, match=r"(?s)failed in ExecuTorch's runtime.*embedding") as raised:
        model(torch.tensor([9]))
    assert ".ptd" not in str(raised.value) and raised.value.code == 0x12
    model(torch.tensor([4]))
    assert capfd.readouterr().err == ""


def test_training_through_a_delegate(kept_export):
    def make():
        net = nn.Sequential(nn.Linear(4, 6), nn.Sigmoid(), nn.Linear(6, 2))
        model, given = Fn(lambda s, x, y: (s.net(x) - y).square().mean(), net=net), (R(3, 4), R(3, 2))
        joint = _export_forward_backward(torch.export.export(copy.deepcopy(model), given))
        partitioner = XnnpackPartitioner(force_non_static_weights_for_f32_linear=True)
        edge = to_edge_transform_and_lower(joint, partitioner=[partitioner], compile_config=loose())
        sgd, steps = torch.optim.SGD(model.parameters(), 0.3), []
        for _ in range(4):
            sgd.zero_grad()
            loss = model(*given)
            loss.backward()
            gradients = {name: each.grad.clone() for name, each in model.named_parameters()}
            steps.append({"inputs": given, "outputs": [loss.detach()], "gradients": gradients})
            sgd.step()
        return edge.to_executorch(ExecutorchBackendConfig()), steps

    folder = kept_export("training", make)
    assert eg.inspect(folder / "model.pte")["methods"][0]["backends"] == ["XnnpackBackend"]
    trainer, sgd = eg._load_for_executorch_for_training(folder / "model.pte"), None
    for step in torch.load(folder / "calls.pt"):
        assert_same(trainer.forward_backward("forward", step["inputs"]), step["outputs"])
        torch.testing.assert_close(trainer.named_gradients(), step["gradients"])
        sgd = sgd or eg.get_sgd_optimizer(trainer.named_parameters(), 0.3)
        sgd.step(trainer.named_gradients())
    with pytest.raises(eg.Error, match="use _load_for_executorch_for_training"):
        eg.load(folder / "model.pte")


@pytest.mark.parametrize(
    ("name", "extra", "status", "words"),
    [
        ("phi3_lora_split", None, 0, "has its operators"),
        ("phi3_lora_stock_silu", None, 1, "lacks: 'aten::empty_permuted.out'"),
        ("phi3_lora_split", "packed_1.ptd", 1, "has packed weights, which ExecuTorch's runtime cannot read"),
        ("phi3_lora_split", "export_1/base", 1, "safetensors"),
    ],
)
def test_verifying_for_executorch(name, extra, status, words, capsys):
    program, data = files(name)
    data = data if extra is None else [data[0], ROOT / "tests/data/formats" / extra]
    assert main(["verify", str(program), *map(str, data), "--runtime", "executorch"]) == status
    assert words in capsys.readouterr().out


def test_an_unknown_backend_is_named():
    data = files("delegated_xnnpack")[0].read_bytes().replace(b"XnnpackBackend", b"UnknownBackend")
    with pytest.raises(eg.Error, match="'UnknownBackend'"):
        eg._load_for_executorch_from_buffer(data)(torch.ones(2, 4))


def test_a_write_reaches_a_strided_input():
    model = Fn(lambda s, x: s.net(x.add_(1)), net=nn.Linear(4, 3))
    planning = MemoryPlanningPass(alloc_graph_input=False)
    program, _ = infer(model, (R(2, 4),), lower=[XnnpackPartitioner()], memory_planning_pass=planning)
    for given in (torch.zeros(4, 2).t(), torch.zeros(2, 4).numpy()[::-1]):
        eg.load(program.buffer)(given)
        assert (given == 1).all()
