"""precision="int8" stays near eager PyTorch's float32."""

import pytest
import torch
from checkpoints import batch
from support import declined_in
from twins import lora, outcome, plain, write_llama

import executorch_go as eg
from executorch_go._native import go

pytestmark = pytest.mark.skipif(not go.gains_from_int8(), reason="needs our vector kernels")
SIZES = {"hidden_size": 192, "intermediate_size": 392, "vocab_size": 200, "initializer_range": 0.05}


def gradient_of(model, inputs):
    found = outcome(model, lambda model: model(**inputs).loss)
    return found.pop("result").item(), torch.cat([each.flatten() for _, each in sorted(found.items())])


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "memory_limit": "120MiB"}, {"bits": 8}])
def test_a_model_stays_near_float32(options, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    base, inputs = write_llama(tmp_path / "base", **SIZES), batch([90, 30])
    torch.manual_seed(1)
    ours = eg.from_pretrained(base, lora(), precision="int8", **options)
    torch.manual_seed(1)
    theirs = plain(base, lora())
    (loss, gradient), (exact_loss, exact) = gradient_of(ours, inputs), gradient_of(theirs, inputs)
    assert loss == pytest.approx(exact_loss, rel=2e-3) and 0.99 < torch.cosine_similarity(gradient, exact, 0) < 0.99999
    assert "product" not in declined_in(lambda: gradient_of(ours, inputs))


def test_an_export_and_its_copy(tmp_path):
    run = eg.export(write_llama(tmp_path / "base", **SIZES), tmp_path / "run", progress=False)
    model, inputs = eg.load(run, precision="int8"), batch([90])
    torch.save(model, tmp_path / "copy.pt")
    loss, exact = model(**inputs).loss, eg.load(run)(**inputs).loss
    assert loss == torch.load(tmp_path / "copy.pt", weights_only=False)(**inputs).loss
    assert 0 < abs(loss - exact) < 0.01


def test_another_precision_is_refused_and_a_useless_one_is_said(run, monkeypatch):
    with pytest.raises(eg.Error, match="must be None or 'int8', not 'int4'"):
        eg.load(run, precision="int4")
    monkeypatch.setenv("EXECUTORCH_GO_KERNELS", "0")
    with pytest.warns(UserWarning, match="gains nothing here"):
        eg.load(run, precision="int8")
