"""The backward pass of a float16 graph, whose gradients are too small or too large for float16."""

import copy
import os
import random

import decoders
import pytest
import torch
import torch.nn.functional as F
from decoders import batch, error_of, load, step
from make_programs import Fn, R, train
from support import run_isolated
from torch import nn

import executorch_go as eg


def unpadded_batch():
    ids, mask, _ = batch(random.Random(0))
    return ids, torch.ones_like(mask), ids


def decoder_with_small_gradients(folder):
    eager = decoders.eager("float16", folder)
    eager.head.weight.mul_(2**-10)
    eg.save_ptd(eager.state_dict(), folder / "weights.ptd")
    return eager


@pytest.mark.parametrize("plan", decoders.PLANS)
def test_small_gradients_do_not_underflow(plan, tmp_path):
    eager, inputs = decoder_with_small_gradients(tmp_path), unpadded_batch()
    exact = step(decoders.widened(eager, torch.float32), inputs)
    assert error_of(step(eager, inputs), exact) > 0.1
    assert error_of(step(load("float16", tmp_path, plan), inputs), exact) < 0.003


@pytest.mark.parametrize("plan", decoders.PLANS)
def test_large_gradients_do_not_overflow(plan, tmp_path):
    eager = decoders.eager("float16", tmp_path)
    # A norm of small activations multiplies their gradient by hundreds.
    for weight in (eager.table.weight, *eager.layers[0].out.parameters(), eager.layers[0].down.weight):
        weight.mul_(2**-9)
    eager.head.weight.mul_(2**12)
    eg.save_ptd(eager.state_dict(), tmp_path / "weights.ptd")
    ids, mask, _ = unpadded_batch()
    one_label = torch.full_like(ids, -100)
    one_label[0, 5] = 7
    inputs = ids, mask, one_label
    exact = step(decoders.widened(eager, torch.float32), inputs)
    assert not all(gradient.isfinite().all() for gradient in step(eager, inputs))
    assert error_of(step(load("float16", tmp_path, plan), inputs), exact) < 0.01


def test_a_grad_scaler_changes_no_gradient(tmp_path):
    decoder_with_small_gradients(tmp_path)
    model, inputs = load("float16", tmp_path), unpadded_batch()
    _, *unscaled = step(model, inputs)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(*inputs)).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    gradients = [parameter.grad for _, parameter in sorted(model.named_parameters())]
    torch.testing.assert_close(gradients, unscaled, rtol=0, atol=0)


@pytest.mark.parametrize("plan", decoders.PLANS)
def test_small_gradients_pass_through_packed_weights(plan, tmp_path):
    eager, inputs = decoder_with_small_gradients(tmp_path), unpadded_batch()
    program, weights = decoders.FOLDER / "float16.pte", tmp_path / "weights.ptd"
    packed = eg.quantize(program, weights, output=tmp_path / "packed.ptd", bits=8, progress=False)
    eager.load_state_dict(eg.load_ptd(packed.path))
    with pytest.MonkeyPatch.context() as patch:
        decoders.planned_as(patch, plan)
        model = eg.load(program, packed.path)
    assert error_of(step(model, inputs), step(decoders.widened(eager, torch.float32), inputs)) < 0.01


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_small_gradients_in_a_forked_child(tmp_path):
    run_isolated(
        """
        import os, pathlib, torch, decoders, test_float16
        folder = pathlib.Path(sys.argv[1])
        eager, inputs = test_float16.decoder_with_small_gradients(folder), test_float16.unpadded_batch()
        exact = decoders.step(decoders.widened(eager, torch.float32), inputs)
        model = decoders.load("float16", folder)
        if os.fork() == 0:
            os._exit(not decoders.error_of(decoders.step(model, inputs), exact) < 0.003)
        assert os.wait()[1] == 0
        """,
        tmp_path,
    )


def test_gradients_of_float16_parameters_are_rounded_after_they_are_scaled():
    def loss(s, ids, x):
        features = F.max_pool2d(s.conv(x).relu(), 2).flatten(1) + s.table(ids)
        hidden = torch.cat([F.gelu(s.norm(features)), features.cumsum(1).softmax(1)], 1)
        return (hidden * 2**-12).amax(1).square().float().add(hidden.float().mean(1) * 2**-24).sum()

    eager = Fn(loss, conv=nn.Conv2d(2, 3, 2), table=nn.Embedding(5, 12), norm=nn.LayerNorm(12)).half()
    ids, x = torch.tensor([1, 4, 1]), R(3, 2, 5, 5).half()
    program, _ = train(eager, (ids, x), run_reinplace_pass=True)

    def scaled(model, *inputs):
        (model(*inputs) * 2**20).backward()
        return [parameter.grad for _, parameter in sorted(model.named_parameters())]

    exact = scaled(copy.deepcopy(eager).float(), ids, x.float())
    assert error_of(scaled(eg.load(program.buffer), ids, x), exact) < 0.01

    trainer = eg._load_for_executorch_for_training_from_buffer(program.buffer)
    trainer.forward_backward("forward", [ids, x])
    declared = [gradient for _, gradient in sorted(trainer.named_gradients().items())]
    torch.testing.assert_close(declared, [(gradient * 2**-20).half() for gradient in exact], rtol=0, atol=2**-24)
