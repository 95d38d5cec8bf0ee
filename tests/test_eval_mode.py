"""After eval(), a call computes what eager PyTorch does in evaluation mode, or is an error."""

import pytest
import torch
from make_programs import Fn, R, infer, train
from support import assert_same, single_operator
from torch import nn

import executorch_go as eg


def test_dropout_is_left_out():
    x = R(64)
    model = eg.load(infer(Fn(lambda s, x: s.drop(x) + 1, drop=nn.Dropout(0.5)), (x,))[0].buffer)
    assert (model(x) == 1).any()
    assert_same(model.eval()(x), x + 1)
    assert (model.train()(x) == 1).any()


def test_a_joint_graph_leaves_it_out_only_without_gradients():
    x, net = R(8, 4), nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
    model = eg.load(train(Fn(lambda s, x: s.net(x).square().sum(), net=net), (x,))[0].buffer).eval()
    with torch.no_grad():
        assert_same(model(x), net.eval()(x).square().sum())
    with pytest.raises(eg.Error, match=r"has dropout.*under torch\.no_grad\(\), or call train\(\)"):
        model(x)


def with_dropped_paths(x):
    return infer(Fn(lambda s, x: x * (torch.rand(4, 1) < 0.5)), (x,))[0].buffer


def with_batch_norm(x):
    arguments = [x, None, None, torch.zeros(3), torch.ones(3), True, 0.1, 1e-5]
    return single_operator("aten::_native_batch_norm_legit.out", arguments, [x, R(3), R(3)])


def with_decomposed_batch_norm(x):
    def norm(s, x):
        s.running_mean.add_(x.mean(0))
        return x - x.mean(0)

    return infer(Fn(norm, running_mean=torch.zeros(3)), (x,), emit_mutable_buffer_names=True)[0].buffer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_dropped_paths, "draws a random mask"),
        (with_batch_norm, "batch's own statistics"),
        (with_decomposed_batch_norm, "batch's own statistics"),
    ],
)
def test_other_steps_of_training_are_refused(make, message):
    model = eg.load(make(R(4, 3)))
    given = [R(*value.layout.sizes) for value in model._session.program.method("forward").inputs]
    model(*given)
    with pytest.raises(eg.Error, match=rf"{message}.*Export it in evaluation mode"):
        model.eval()(*given)


def test_noise_and_instance_norm_are_no_steps_of_training():
    x, norm = R(4, 3, 8), nn.InstanceNorm1d(3)
    model = eg.load(infer(Fn(lambda s, x: (s.norm(x), torch.rand_like(x)), norm=norm), (x,))[0].buffer).eval()
    assert_same(model(x)[0], norm.eval()(x))
    assert not torch.equal(model(x)[1], model(x)[1])
