"""An export's folder with a quantized base."""

import copy
import json
import os
import pickle
import shutil
import warnings

import checkpoints
import peft
import pytest
import torch
import transformers as hf
from checkpoints import batch, randomize, step
from packing import dequantized
from safetensors.torch import load_file, save_file
from support import FORMATS, assert_same

import executorch_go as eg
from executorch_go import _inspect, _planning
from executorch_go._cli import main


@pytest.fixture
def run(run):
    eg.quantize(run, progress=False)
    return run


def twin_on_dequantized(model, base, folder):
    """PEFT on a copy of the checkpoint whose matrices went through torchao."""
    shutil.copytree(base, folder / "dequantized")
    for path in (folder / "dequantized").glob("*.safetensors"):
        weights = {key: value.clone() for key, value in eg.load_ptd(path).items()}
        weights |= {key: dequantized(value).contiguous() for key, value in weights.items() if value.dim() == 2}
        save_file(weights, path, {"format": "pt"})
    with pytest.warns(UserWarning, match="base is quantized"):
        model.save_peft(folder / "adapter")
    eager = hf.AutoModelForCausalLM.from_pretrained(
        folder / "dequantized", dtype="float32", attn_implementation="eager"
    )
    return peft.PeftModel.from_pretrained(eager, folder / "adapter", is_trainable=True).eval()


@pytest.mark.parametrize("name", checkpoints.CONFIGS)
def test_training_follows_peft_on_the_dequantized_weights(name, tmp_path, monkeypatch):
    run = checkpoints.export(name, tmp_path)
    assert main(["quantize", str(run), "--bits", "4"]) == 0
    model, inputs = randomize(eg.load(run)).eval(), batch([9, 6])
    twin = twin_on_dequantized(model, tmp_path / "base", tmp_path)
    expected = step(twin, inputs)
    assert_same(step(model, inputs), expected)

    view = model.as_peft()
    assert_same(step(view, inputs), expected)
    with torch.inference_mode():
        asked = {"input_ids": inputs["input_ids"][:1, :4], "max_new_tokens": 3, "do_sample": False}
        assert torch.equal(view.generate(**asked), twin.generate(**asked))

    monkeypatch.setattr(_planning, "LARGE_BYTES", 2)
    assert "kernel tiles" in _inspect.plan_text(run, None)
    tiled = eg.load(run).eval()
    tiled.load_state_dict(model.state_dict())
    assert_same(step(tiled, inputs), expected)


def test_as_peft_keeps_the_weights_packed(run):
    view = eg.load(run).as_peft()
    weight = view.get_input_embeddings().weight
    expected = eg.load_ptd(run / "base.int4.ptd")["model.embed_tokens.weight"]
    assert weight is view.get_output_embeddings().weight
    with torch.inference_mode():
        assert torch.equal(weight.t() + 1, expected.t() + 1) and weight.tolist() == expected.tolist()
    ids = batch([4])["input_ids"]
    twin = copy.deepcopy(view)
    assert torch.equal(twin(input_ids=ids).logits, view(input_ids=ids).logits)

    written = twin.get_input_embeddings().weight
    written.data[4][:2].zero_()
    assert written[4].tolist() == [0, 0, *expected[4, 2:].tolist()]
    assert repr(weight) == "StoredWeight(int4, shape=[96, 16], dtype=torch.float32)"
    assert view.to("meta").get_input_embeddings().weight.is_meta


def loss_of(*arguments):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return eg.load(*arguments)(**batch([7])).loss


def test_the_folder_needs_no_checkpoint_and_can_move(run, tmp_path):
    packed, plain = loss_of(run), loss_of(run, tmp_path / "base")
    assert packed != plain and loss_of(run, run / "base.int4.ptd") == packed
    assert eg.inspect(run)["export"]["encodings"] == ["int4 with a scale for each row"]
    shutil.rmtree(tmp_path / "base")
    moved = run.rename(tmp_path / "moved")
    assert loss_of(moved) == packed
    model, inputs = eg.load(moved), batch([5])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(**inputs).loss == model(**inputs).loss

    (moved / "base.int4.ptd").unlink()
    with pytest.raises(eg.Error, match=r"packed base is no longer at .*base\.int4\.ptd.*remove packed_base"):
        eg.load(moved)
    assert eg.inspect(moved)["export"]["encodings"] == []


def test_a_config_beside_the_packed_base_makes_no_checkpoint(run, tmp_path):
    (run / "config.json").write_text("{}")
    with pytest.warns(UserWarning, match="base is quantized"):
        eg.load(run).save_peft(tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "base")


def test_quantizing_again_starts_from_the_checkpoint(run, tmp_path):
    in_4_bits, plain = loss_of(run), loss_of(run, tmp_path / "base")
    assert eg.quantize(run, bits=8, progress=False).path == run / "base.int8.ptd"
    assert 0 < abs(loss_of(run) - plain) < abs(in_4_bits - plain)
    eg.quantize(run, output=tmp_path / "elsewhere.ptd", progress=False)
    assert loss_of(run) == in_4_bits and eg.inspect(run)["export"]["packed_base"].endswith("elsewhere.ptd")
    with pytest.raises(eg.Error, match="one of the inputs"):
        eg.quantize(run, output=run / "adapter.ptd", force=True)
    with pytest.raises(eg.Error, match="exists; pass --force"):
        eg.quantize(run, group_size=8)


def test_only_the_whole_base_is_quantized_for_an_export(tmp_path):
    run = checkpoints.export("phi3", tmp_path)
    before = (run / "export.json").read_text()
    with pytest.raises(eg.Error, match="in none of the data files"):
        eg.quantize(run, min((tmp_path / "base").glob("*.safetensors")))
    with pytest.raises(eg.Error, match="in both"):
        eg.quantize(run, [tmp_path / "base", run / "adapter.ptd"])
    assert (run / "export.json").read_text() == before and not (run / "base.int4.ptd").exists()


def test_a_read_only_export_is_given_its_packed_base_by_hand(run, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    options = {"bits": 8, "output": tmp_path / "mine.ptd", "progress": False}
    with pytest.raises(eg.Error, match=r"read-only.*train\.pte' with the checkpoint"):
        eg.quantize(run, **options)
    path = eg.quantize(run / "train.pte", tmp_path / "base", **options).path
    assert loss_of(run) == loss_of(run, run / "base.int4.ptd") != loss_of(run, path)


def with_first_row_changed(weights):
    """No sample sees that."""
    weights = {key: value.clone() for key, value in weights.items()}
    next(value for key, value in weights.items() if "embed_tokens" in key)[0] += 1
    return weights


def test_exporting_again_keeps_the_packed_base_of_the_same_weights(run, tmp_path):
    packed = loss_of(run)
    assert loss_of(eg.export(tmp_path / "base", run, **checkpoints.BOUNDS)) == packed

    edited = shutil.copytree(tmp_path / "base", tmp_path / "edited") / "model.safetensors"
    save_file(with_first_row_changed(load_file(edited)), edited, {"format": "pt"})
    assert "packed_base" not in eg.inspect(eg.export(edited.parent, run, **checkpoints.BOUNDS))["export"]

    other = checkpoints.write("llama", tmp_path / "other", seed=1)
    eg.export(other, run, **checkpoints.BOUNDS)
    assert json.loads((run / "export.json").read_text())["executorch_go_export"] == 1
    with pytest.warns(UserWarning, match="base differs"):
        eg.load(run, run / "base.int4.ptd")


def test_saving_and_loading_adapters(run, tmp_path):
    model, inputs = randomize(eg.load(run)), batch([5])
    with pytest.raises(eg.Error, match="would lose"):
        model.save(run / "base.int4.ptd")
    model.save(tmp_path / "all.ptd", complete=True)
    assert_same(eg.load(run / "train.pte", tmp_path / "all.ptd")(*inputs.values()), model(**inputs).loss)

    # PEFT repeats the embeddings in some adapters.
    with pytest.warns(UserWarning, match="base is quantized"):
        model.save_peft(tmp_path / "adapter")
    path, key = tmp_path / "adapter/adapter_model.safetensors", "model.embed_tokens.weight"
    repeated = {f"base_model.model.{key}": load_file(tmp_path / "base/model.safetensors")[key]}
    save_file({name: value.clone() for name, value in load_file(path).items()} | repeated, path)
    fresh = eg.load(run)
    fresh.load_adapter(tmp_path / "adapter")
    assert fresh(**inputs).loss == model(**inputs).loss
    save_file(with_first_row_changed(load_file(path)), path)
    with pytest.raises(eg.Error, match=r"no replaceable weight for .*embed_tokens"):
        fresh.load_adapter(tmp_path / "adapter")


def test_the_stored_record_of_version_2_opens(tmp_path):
    """tests/data/formats/export_2 is never made again. It has what quantizing changed in export_1."""
    run = shutil.copytree(FORMATS / "export_1/run", tmp_path / "run")
    shutil.copytree(FORMATS / "export_2", run, dirs_exist_ok=True)
    model, inputs = randomize(eg.load(run)), batch([6, 4])
    assert_same(step(model, inputs), step(twin_on_dequantized(model, FORMATS / "export_1/base", tmp_path), inputs))
