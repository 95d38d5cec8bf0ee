"""A call gives autograd the right gradient, or an error."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from make_programs import Fn, R, exir, loose
from support import FORMATS, assert_same, data_of, files, inputs
from torch import nn
from torch.autograd import forward_ad
from torch.export import export
from torch.export.experimental import _export_forward_backward

import executorch_go as eg

JOINT = "train_with_mutated_buffer"


def test_only_the_loss_is_differentiable():
    net = nn.Linear(3, 2)
    eager, x = Fn(lambda s, x: (s.net(x).detach(), s.net(x).square().mean()), net=net), R(4, 3)
    joint = _export_forward_backward(export(eager, (x,)), joint_loss_index=1)
    program = exir().to_edge(joint, compile_config=loose()).to_executorch().buffer
    model = eg.load(program, loss_index=1)
    model.net.bias.requires_grad_(False)
    (model(x)[1] * 3).backward()
    assert_same(model.net.weight.grad, torch.autograd.grad(eager(x)[1] * 3, net.weight)[0])
    assert model.net.bias.grad is None
    for message, backward in [
        ("cannot differentiate output 0", lambda: model(x)[0].sum().backward()),
        ("cannot differentiate output 1", lambda: eg.load(program)(x)[1].backward()),
        ("detach its inputs", lambda: model(x.clone().requires_grad_())[1].backward()),
        ("second derivatives", lambda: torch.autograd.grad(model(x)[1], model.net.weight, create_graph=True)),
    ]:
        with pytest.raises(eg.Error, match=message):
            backward()


CALLS = {
    "inference": lambda x, y: eg.load(*files("dynamic_batch"))(x),
    "frozen": lambda x, y: eg.load(*files(JOINT)).requires_grad_(False)(x, y),
    "delegated": lambda x, y: eg.load(*files("delegated_xnnpack"))(x[:, :2].t()),
    "module": lambda x, y: eg._load_for_executorch(*files("dynamic_batch"))(x)[0],
    "method": lambda x, y: eg._load_program(files("dynamic_batch")[0]).load_method("forward")(x)[0],
    "trainer": lambda x, y: eg._load_for_executorch_for_training(*files(JOINT)).forward_backward("forward", (x, y))[0],
}


@pytest.mark.parametrize("kind", CALLS)
def test_a_gradient_for_an_input_is_an_error_and_not_zero(kind, request):
    if kind == "delegated":
        request.getfixturevalue("exporter")
    x, y = R(4, 3, requires_grad=True), R(4, 2)
    output = CALLS[kind](x, y)
    with pytest.raises(eg.Error, match="no gradients for its inputs"):
        (x.sum() + output.mul_(2).sum()).backward()
    with torch.no_grad():
        assert_same(CALLS[kind](x, y), output.detach() / 2)
    assert not CALLS[kind](x.detach(), y).requires_grad


def test_a_gradient_for_a_buffer_is_an_error():
    model, count = eg.load(*files("counter_state")), torch.ones(2, requires_grad=True)
    output = torch.func.functional_call(model, {"count": count * 1}, (R(2),))
    with pytest.raises(eg.Error, match="inputs or buffers"):
        (count + output).sum().backward()


def test_a_gradient_through_an_earlier_call_is_an_error():
    model, prompt = eg.load(*files("counter_state")), R(2, requires_grad=True)
    model(prompt)
    with pytest.raises(eg.Error, match="reset_state"):
        (model(R(2)) + prompt).sum().backward()
    model.reset_state()
    assert not model(R(2)).requires_grad


def test_other_kinds_of_derivative_are_errors():
    inference, joint, x = eg.load(*files("dynamic_batch")), eg.load(*files(JOINT)), R(4, 3)
    with forward_ad.dual_level(), pytest.raises(eg.Error, match="forward-mode"):
        inference(forward_ad.make_dual(x, torch.ones_like(x)))
    with pytest.raises(eg.Error, match=r"torch\.func"):
        torch.func.grad(lambda x: inference(x).sum())(x)
    with pytest.raises(eg.Error, match=r"torch\.func"):
        torch.func.grad(lambda p: torch.func.functional_call(joint, p, (x, R(4, 2))))(dict(joint.named_parameters()))
    batches = R(5, 4, 3)
    assert_same(torch.vmap(eg.load(*files("several_results")))(R(5, 2, 10))[0].shape, (5, 2, 3))
    assert_same(torch.vmap(inference)(batches), torch.stack([inference(batch) for batch in batches]))


def test_a_method_without_gradients_cannot_be_part_of_a_loss():
    net, x, y = nn.Linear(3, 2), R(4, 3), R(4, 2)
    methods = {
        "forward": _export_forward_backward(export(Fn(lambda s, x, y: F.mse_loss(s.net(x), y), net=net), (x, y))),
        "predict": export(Fn(lambda s, x: s.net(x), net=net), (x,)),
    }
    program = (
        exir()
        .to_edge(methods, compile_config=loose())
        .to_executorch(exir().ExecutorchBackendConfig(external_constants=True))
    )
    model = eg.load(program.buffer, data_of(program))
    predicted = model.run_method("predict", [x])
    with pytest.raises(eg.Error, match=r"depends on a result of method 'predict'.*detach it"):
        (model(x, y) + predicted.sum()).backward()
    model(x, predicted.detach()).backward()
    with torch.no_grad():
        target = model.run_method("predict", [x])
    model(x, target).backward()


def expect_a_noticed_write(tensor, write):
    product = (torch.ones(tensor.shape, requires_grad=True) * tensor).sum()
    write()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("name", [JOINT, "cache_read_before_in_place_write", "states_swap"])
def test_a_call_bumps_the_version_of_what_it_changes(name):
    model = eg.load(*files(name))
    versions = [parameter._version for parameter in model.parameters()]
    for buffer in model.buffers():
        expect_a_noticed_write(buffer, lambda: model(*inputs(name)))
        expect_a_noticed_write(buffer, model.reset_state)
    assert list(model.buffers()) and versions == [parameter._version for parameter in model.parameters()]


def test_other_writes_bump_the_version():
    method = eg._load_program(files("counter_state")[0]).load_method("forward")
    expect_a_noticed_write(method.get_attribute("count"), lambda: method(np.ones(2, "f4")))
    bias = torch.zeros(2)
    expect_a_noticed_write(bias, lambda: eg.DataMap(FORMATS / "external_1.4.ptd").load_into("bias", bias))
    model = eg.load(*files("phi3_lora_split"))
    expect_a_noticed_write(next(model.parameters()), lambda: model.load_adapter(FORMATS / "ours_1_peft"))
