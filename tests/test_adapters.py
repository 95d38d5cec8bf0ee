"""Saving trained weights, and swapping adapters."""

import export_phi3_lora
import pytest
import torch
from make_programs import Fn, infer
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support import FORMATS, assert_same, files, inputs

import executorch_go as eg
from executorch_go._engine.delegates import executorch_runtime

PHI3 = "phi3_lora_split"
TOKENS = inputs(PHI3)[0]


@pytest.fixture
def trained():
    model = eg.load(*files(PHI3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    for _ in range(3):
        model(TOKENS, TOKENS).backward()
        optimizer.step()
    return model


@pytest.fixture
def logits(trained):
    """What eager PEFT gives with the trained weights."""
    eager = export_phi3_lora.build("tiny")
    untrained = eager.model(TOKENS).logits
    assert not eager.load_state_dict(trained.state_dict(), strict=False).unexpected_keys
    result = eager.model(TOKENS).logits.detach()
    assert (result - untrained).abs().max() > 0.01
    return result


@pytest.fixture
def inference(kept_export):
    def make():
        model = Fn(lambda s, x: s.net(x, use_cache=False).logits, net=export_phi3_lora.build("tiny").model)
        return infer(model, (TOKENS,), external_constants=lambda node: "adapter" if "lora_" in node.name else "base")

    folder = kept_export("phi3-inference", make)
    return folder / "model.pte", [folder / "base.ptd", folder / "adapter.ptd"]


def test_peft_loads_the_adapter(trained, logits, tmp_path):
    trained.save_peft(tmp_path / "new/adapter", lora_alpha=16)
    base = export_phi3_lora.build("tiny").model.unload()
    assert_same(PeftModel.from_pretrained(base, tmp_path / "new/adapter")(TOKENS).logits.detach(), logits)


def test_executorch_runs_a_complete_file_for_another_export(trained, logits, inference, tmp_path):
    trained.save(tmp_path / "all.ptd", complete=True, target=inference[0])
    module = executorch_runtime.find()._load_for_executorch(str(inference[0]), str(tmp_path / "all.ptd"))
    assert_same(module(TOKENS), [logits])
    trained.save(tmp_path / "adapter.ptd", target=inference[0])
    assert_same(eg.load(inference[0], [inference[1][0], tmp_path / "adapter.ptd"])(TOKENS), logits)


def test_saved_files_load_with_the_training_program(trained, tmp_path):
    program, (_, base) = files(PHI3)
    trained.save(tmp_path / "adapter.ptd")
    trained.save(tmp_path / "all.ptd", complete=True)
    for data in ([base, tmp_path / "adapter.ptd"], tmp_path / "all.ptd"):
        assert eg.load(program, data)(TOKENS, TOKENS) == trained(TOKENS, TOKENS)


@pytest.mark.parametrize("name", ["a.ptd", "peft", "peft/adapter_model.safetensors"])
def test_load_adapter(name, trained, logits, inference, tmp_path):
    trained.save(tmp_path / "a.ptd")
    trained.save_peft(tmp_path / "peft", 16)
    training, serving, bystander = eg.load(*files(PHI3)), eg.load(*inference), eg.load(*inference)
    parameters, before = list(training.parameters()), bystander(TOKENS)
    training.load_adapter(tmp_path / name)
    serving.load_adapter(tmp_path / name)
    assert all(map(torch.equal, parameters, trained.parameters()))
    assert_same(serving(TOKENS), logits)
    assert torch.equal(bystander(TOKENS), before)


def test_an_adapter_that_peft_saved(inference, tmp_path):
    eager = export_phi3_lora.build("tiny").model
    for parameter in eager.parameters():
        parameter.data *= 1 + parameter.requires_grad
    eager.save_pretrained(tmp_path)
    model = eg.load(*inference)
    model.load_adapter(tmp_path)
    assert_same(model(TOKENS), eager(TOKENS).logits.detach())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w, key: w.pop(key), "it lacks"),
        (lambda w, key: w.update({key: torch.ones(2, 2)}), r"but is float32\[2, 2\]"),
        (lambda w, key: w.update({key: w[key].long()}), "but is int64"),
        (lambda w, key: w.update({"stray.weight": torch.ones(1)}), "no replaceable weight for 'stray.weight'$"),
        (lambda w, key: w.update({"base_model.model.lm_head.weight": torch.ones(128, 32)}), "lm_head"),
    ],
)
def test_an_adapter_that_does_not_fit_changes_nothing(change, message, trained, inference, tmp_path):
    trained.save_peft(tmp_path, 16)
    weights = load_file(tmp_path / "adapter_model.safetensors")
    change(weights, max(weights))
    save_file(weights, tmp_path / "bad.safetensors")
    for model, given in [(eg.load(*files(PHI3)), (TOKENS, TOKENS)), (eg.load(*inference), (TOKENS,))]:
        before = model(*given)
        with pytest.raises(eg.Error, match=message):
            model.load_adapter(tmp_path / "bad.safetensors")
        assert torch.equal(model(*given), before)


def test_what_is_not_plain_lora(trained, tmp_path):
    with pytest.raises(eg.Error, match="not a plain LoRA weight"):
        eg.load(*files("train_external_mutable")).save_peft(tmp_path, 16)
    with pytest.raises(eg.Error, match="lora_alpha"):
        trained.save_peft(tmp_path, None)
    with pytest.raises(eg.Error, match="DoRA"):
        trained.save_peft(tmp_path, 16, use_dora=True)
    assert not list(tmp_path.iterdir())


def test_an_adapter_replaces_the_last_one(tmp_path):
    model, x = eg.load(FORMATS / "external_1.4.pte", FORMATS / "external_1.4.ptd"), torch.ones(1, 3)
    for adapter, expected in [({"bias": torch.zeros(2)}, [6, 24]), ({"weight": torch.zeros(2, 3)}, [20, 40])]:
        eg.save_ptd(adapter, tmp_path / "a.ptd")
        model.load_adapter(tmp_path / "a.ptd")
        assert model(x).tolist() == expected
    model.reset_state(parameters=True)
    assert model(x).tolist() == [26, 64]
    model.load_adapter(tmp_path / "a.ptd")
    model.close()
    model.save(tmp_path / "b.ptd")
    assert list(eg.load_ptd(tmp_path / "b.ptd")) == ["weight"]
