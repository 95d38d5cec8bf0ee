"""A program as a torch.nn.Module."""

import copy
import io
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from make_programs import Fn, R, exir, infer, loose, train
from support import ROOT, assert_same, calls, data_of, eager_phi3, files, inputs, steps_in
from torch import nn
from torch.export import export
from torch.export.experimental import _export_forward_backward

import executorch_go as eg

PHI3 = "phi3_lora_split"


def fit(model, steps, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(steps):
        model(*inputs("train_with_mutated_buffer")).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def test_thirty_adamw_steps_follow_eager_peft():
    batches, results = torch.randint(2, 128, (30, 2, 1, 10)), []
    for model in (eg.load(*files(PHI3)), eager_phi3()):
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        optimizer = torch.optim.AdamW(trained.values(), 1e-3)
        schedule, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30), []
        for batch in batches:
            for tokens in batch:
                (loss := model(tokens, tokens) / 2).backward()
                losses.append(loss.item())
            assert nn.utils.clip_grad_norm_(trained.values(), 0.05) > 0.05
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        results.append((losses, trained))
    # Adam magnifies the rounding of a gradient near zero: eager PyTorch itself ends 2e-5 from its float64 run.
    torch.testing.assert_close(*results, rtol=0, atol=5e-5)


def test_load_lists_everything_that_is_wrong(tmp_path):
    program, (adapter, base) = files(PHI3)
    weights = eg.load_ptd(adapter)
    first, second, *_ = weights
    del weights[first]
    weights[second] = weights[second].double()
    eg.save_ptd(weights, tmp_path / "adapter.ptd")
    with pytest.raises(eg.Error, match=f"(?s){first}.*in none.*{second}.*float64"):
        eg.load(program, [base, tmp_path / "adapter.ptd"])
    with pytest.raises(eg.Error, match="loss_index is 1"):
        eg.load(*files(PHI3), loss_index=1)
    with pytest.raises(eg.Error, match="cannot use device"):
        eg.load(*files(PHI3), device="cuda:99")


def test_repr_and_structure():
    model, eager = eg.load(*files(PHI3)), eager_phi3()
    assert "forward(int64[1, 10], int64[1, 10]) -> float32[]" in repr(model)
    frozen = sum(t.numel() for t in [*eager.parameters(), *eager.buffers()] if not t.requires_grad)
    assert f"trainable params: 3,072 || frozen params: {frozen:,}" in repr(model)
    assert model.get_submodule(
        "model.base_model.model.model.layers.1.self_attn.o_proj.lora_A.default"
    ).weight.shape == (8, 32)


def test_inference_programs_and_several_outputs():
    call = calls("several_results")[0]
    outputs = eg.load(*files("several_results"))(*call["inputs"])
    assert type(outputs) is tuple
    assert_same(outputs, call["outputs"])
    assert eg.load(*files("constant_methods")).run_method("title") == "phi"


def test_no_grad_skips_the_backward_pass(monkeypatch):
    monkeypatch.setenv("EXECUTORCH_GO_KERNELS", "0")
    model, counts = eg.load(*files(PHI3)), []
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            steps = steps_in(lambda: assert_same(model(*inputs(PHI3)).detach(), calls(PHI3)[0]["outputs"][0]))
        counts.append(steps["mm.out"])
    assert counts == [40, 17]


@pytest.mark.parametrize(
    ("attribute", "named", "shares"), [("net", True, True), ("other", True, True), ("net", False, False)]
)
def test_other_methods_see_the_trained_weights(attribute, named, shares):
    net, x = nn.Linear(3, 2), R(4, 3)
    methods = {
        "forward": _export_forward_backward(export(Fn(lambda s, x, y: F.mse_loss(s.net(x), y), net=net), (x, R(4, 2)))),
        "predict": export(Fn(lambda s, x: (m := getattr(s, attribute))(x) + m.bias * 2, **{attribute: net}), (x,)),
    }
    program = (
        exir()
        .to_edge(methods, compile_config=loose())
        .to_executorch(exir().ExecutorchBackendConfig(external_constants=named))
    )
    model = eg.load(program.buffer, data_of(program))

    def expect_the_weights_of(used):
        assert_same(model.run_method("predict", (x,)), F.linear(x, used.weight, used.bias) + used.bias * 2)

    expect_the_weights_of(net)
    fit(model, 3)
    if shares:
        expect_the_weights_of(model.net)
    else:
        with pytest.raises(eg.Error, match=r"would run on the initial ones.*external_constants"):
            model.run_method("predict", (x,))


@pytest.mark.parametrize("assign", [False, True])
def test_a_resumed_run_is_bit_exact(assign):
    whole, first, resumed = (eg.load(*files("train_with_mutated_buffer")) for _ in range(3))
    fit(whole, 6)
    torch.save([(optimizer := fit(first, 3)).state_dict(), first.state_dict()], checkpoint := io.BytesIO())
    saved_optimizer, saved_model = torch.load(io.BytesIO(checkpoint.getvalue()))
    resumed.load_state_dict(saved_model, assign=assign)
    optimizer = torch.optim.AdamW(resumed.parameters())
    optimizer.load_state_dict(saved_optimizer)
    fit(resumed, 3, optimizer)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert list(whole.state_dict()) == ["net.weight", "net.bias", "_state.forward.0"]
    assert whole.state_dict()["_state.forward.0"] == 6


def test_state_is_shared_and_reset():
    model = eg.load(*files("state_shared_by_methods"))
    model.run_method("put", [torch.ones(2)])
    assert list(model.state_dict()) == ["total"] and model.run_method("add", [torch.ones(2)]).tolist() == [2, 2]
    model = eg.load(*files("train_with_mutated_buffer"))
    initial = copy.deepcopy(model.state_dict())
    fit(model, 2)
    model.reset_state()
    assert model.state_dict()["_state.forward.0"] == 0 and not torch.equal(model.net.bias, initial["net.bias"])
    model.reset_state(parameters=True)
    torch.testing.assert_close(model.state_dict(), initial, rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_carry_their_state_and_train_alone(duplicate):
    model = eg.load(*files("train_with_mutated_buffer"))
    fit(model, 2)
    twin, before = duplicate(model), copy.deepcopy(model.state_dict())
    fit(twin, 2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    fit(model, 2)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    twin.reset_state(parameters=True)
    assert torch.equal(twin.net.bias, eg.load(*files("train_with_mutated_buffer")).net.bias)


def test_names_that_clash_with_the_modules_own():
    model = eg.load(train(Fn(lambda s, x: s.save(x).sum(), save=nn.Linear(2, 1)), (R(2),))[0].buffer)
    model(R(2)).backward()
    assert {name: p.grad is not None for name, p in model.named_parameters()} == {
        "save.weight": True,
        "save.bias": True,
    }


def test_casting_is_refused():
    model = eg.load(*files(PHI3))
    with pytest.raises(eg.Error, match="cannot be cast"):
        model.half()
    assert_same(model.float().to("cpu")(*inputs(PHI3)).detach(), calls(PHI3)[0]["outputs"][0])


def test_every_tensor_follows_a_move():
    """The meta device refuses any CPU tensor, so it checks without a GPU that none is left behind."""
    model = eg.load(*files(PHI3)).to("meta")
    (loss := model(*inputs(PHI3))).backward()
    assert loss.is_meta and all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    "backend",
    ["gloo", pytest.param("nccl", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"))],
)
@pytest.mark.slow
def test_two_torchrun_processes_match_one(backend):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, ROOT / "tests/distributed_job.py", backend], check=True, timeout=300, env=environment)


def test_casting_is_refused_for_buffers_too():
    x = torch.ones(2, dtype=torch.bfloat16)
    model = eg.load(infer(Fn(lambda s, x: s.cache.add_(x) * 1, cache=x * 0), (x,))[0].buffer)
    with pytest.raises(eg.Error, match="cannot be cast"):
        model.float()
    assert model(x).tolist() == [1, 1]


@pytest.mark.parametrize("same", [True, False])
def test_two_joint_graphs_share_only_equal_parameters(same):
    first, x = nn.Linear(2, 1), R(2)
    nets = {"forward": first, "other": first if same else nn.Linear(2, 1)}
    methods = {
        name: _export_forward_backward(export(Fn(lambda s, x: s.net(x).sum(), net=net), (x,)))
        for name, net in nets.items()
    }
    program = exir().to_edge(methods, compile_config=loose()).to_executorch().buffer
    if not same:
        with pytest.raises(eg.Error, match=r"each train another 'net\.weight'"):
            eg.load(program)
        return
    model = eg.load(program)
    model.net.bias.data += 1
    assert_same(model.run_method("other", [x]).detach(), first(x).sum().detach() + 1)
