"""The stored decoders, each beside the eager model that it has the weights of."""

import copy

import pytest
import torch
from make_decoders import MAX_BATCH, MAX_LENGTH, STYLES, WORDS, Decoder
from support import ROOT

import executorch_go as eg
from executorch_go import _planning
from executorch_go._native import go

FOLDER = ROOT / "tests/data/decoders"
# With this for a large tensor, these small programs are tiled and pooled as real ones are.
SMALL = 64
PLANS = {
    "plain": {_planning.PASSES_SWITCH: "0"},
    "tiled": {_planning.KERNELS_SWITCH: "0"},
    "fused": {},
}


def needs_kernels():
    if not go.instruction_set():
        pytest.skip("this processor has no kernels")


def eager(name, folder, seed=0):
    """Also writes its weights."""
    torch.manual_seed(seed)
    model = Decoder(STYLES[name])
    eg.save_ptd(model.state_dict(), folder / "weights.ptd")
    return model


def planned_as(patch, plan, large_bytes=SMALL):
    patch.setattr(_planning, "LARGE_BYTES", large_bytes)
    for switch, value in PLANS[plan].items():
        patch.setenv(switch, value)


def load(name, folder, plan="fused", large_bytes=SMALL, **options):
    with pytest.MonkeyPatch.context() as patch:
        planned_as(patch, plan, large_bytes)
        return eg.load(FOLDER / f"{name}.pte", folder / "weights.ptd", **options)


def summary(name, plan="fused"):
    with pytest.MonkeyPatch.context() as patch:
        planned_as(patch, plan)
        return eg.inspect(FOLDER / f"{name}.pte")["methods"][0]["plan"]


def batch(random, rows=MAX_BATCH, length=MAX_LENGTH):
    """Each row is padded on one side or has holes, and ignores the labels of a prompt. One label always counts."""
    ids = torch.tensor([[random.randrange(WORDS) for _ in range(length)] for _ in range(rows)])
    mask, labels = torch.ones_like(ids), ids.clone()
    for row in range(rows):
        count = random.randrange(length - 1)
        padded = random.choice([range(count), range(length - count, length), random.sample(range(length), count), []])
        mask[row, list(padded)] = 0
        labels[row, : random.randrange(length)] = -100
    labels[mask == 0] = -100
    labels[0, -1] = ids[0, -1]
    return ids, mask, labels


def random_batch(random, name):
    if not STYLES[name].dynamic:
        return batch(random)
    length = random.choice([3, 17, 64, 65, MAX_LENGTH, random.randint(3, MAX_LENGTH)])
    return batch(random, random.randint(1, MAX_BATCH), length)


def step(model, inputs, seed=0):
    """The loss, and then the gradients in the order of their names."""
    torch.manual_seed(seed)
    loss = model(*inputs)
    trained = [parameter for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]
    return [loss.detach(), *torch.autograd.grad(loss, trained)]


def widened(model, dtype):
    return copy.deepcopy(model).to(dtype)


def error_of(actual, expected):
    """The largest relative error of any tensor, each taken as a whole."""
    pairs = zip(actual, expected, strict=True)
    errors = [(a.double() - b.double()).norm() / b.double().norm().clamp(min=1e-6) for a, b in pairs]
    return float(torch.stack(errors).max())
