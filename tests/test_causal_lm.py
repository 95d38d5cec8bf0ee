"""The model of an export's folder: its calls, adapters and as_peft."""

import copy
import pickle

import checkpoints
import pytest
import torch
import transformers as hf
from checkpoints import batch, randomize
from support import assert_same, edit_json, run_isolated

import executorch_go as eg
from executorch_go._hf.models.stored import as_stored


def test_ways_to_call(model):
    inputs = batch([6, 6])
    ids, mask, labels = inputs.values()
    expected = model(ids, mask, labels)
    assert isinstance(expected, torch.Tensor) and model(ids, None, labels) == expected
    with pytest.raises(AttributeError, match=r"no 'generate'; use model\.as_peft"):
        model.generate(ids)
    for outputs in (
        model(**inputs, use_cache=False, position_ids=None, output_attentions=False),
        model(ids, labels=labels),
        model(input_ids=ids.int(), attention_mask=mask.bool(), labels=labels.tolist()),
        copy.deepcopy(model)(**inputs),
        pickle.loads(pickle.dumps(model))(**inputs),
    ):
        assert outputs.loss == outputs["loss"] == outputs[0] == expected


def test_inputs_that_change_nothing_are_taken(model):
    inputs = batch([6, 3])
    for idle in (
        {"position_ids": torch.arange(6)[None]},
        {"position_ids": torch.arange(6) * inputs["attention_mask"]},
        {"token_type_ids": torch.ones(2, 6, dtype=torch.long)},
    ):
        assert model(**inputs, **idle).loss == model(**inputs).loss


def test_the_vocabulary_is_not_taken_for_the_positions(tmp_path):
    model = eg.load(checkpoints.export("gpt2", tmp_path))
    assert model(input_ids=[[95, 0]], labels=[[-1, 95]]).loss > 0
    with pytest.raises(eg.Error, match="has 96 tokens"):
        model(input_ids=[[96, 0]], labels=[[0, 0]])


def test_padding_changes_nothing(model):
    alone = batch([5])
    fills = {"input_ids": 7, "attention_mask": 0, "labels": -100}
    alone["labels"][:, 0] = -100
    for sides in ((0, 4), (4, 0)):
        padded = {name: torch.nn.functional.pad(alone[name], sides, value=fill) for name, fill in fills.items()}
        assert_same(model(**padded).loss, model(**alone).loss)


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("count", [None, 0, 9])
def test_a_batch_without_labels_adds_nothing(length, count, model):
    ids = batch([length])["input_ids"]
    loss = model(input_ids=ids, labels=torch.full_like(ids, -100), num_items_in_batch=count).loss
    loss.backward()
    assert loss == 0 and not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None}, "needs input_ids and labels.*as_peft"),
        ({"position_ids": torch.arange(3)}, r"position_ids is \[3\], but input_ids is \[2, 3\]"),
        ({"position_ids": [[0, 1, 2], [0, 1, 0]]}, "cannot keep packed documents apart"),
        ({"is_causal": False}, "no input 'is_causal'"),
        ({"inputs_embeds": torch.ones(2, 3, 16)}, "no input 'inputs_embeds'"),
        (
            {"input_ids": [[5, 6, 7], [5, 96, 7]]},
            "input_ids has the token 96, .* has 96 tokens.*resize_token_embeddings",
        ),
        ({"labels": [[5, 6, 7], [5, 6, 103]]}, "labels has the token 103"),
        ({"input_ids": [[5, 6, 7], [5, 6, -100]]}, "token -100.*Pad input_ids with a real token"),
        ({"attention_mask": torch.ones(1, 3)}, r"one shape.*attention_mask is \[1, 3\]"),
        ({"labels": torch.ones(2, 3)}, "labels must hold integers"),
        (batch([3] * 5), "5 rows of 3 tokens.*--max-batch 4 and --max-length 16"),
        (batch([17]), "1 rows of 17 tokens"),
    ],
)
def test_bad_calls(change, message, model):
    with pytest.raises(eg.Error, match=message):
        model(**(batch([3, 3]) | change))


def test_another_alpha_is_rescaled(model, tmp_path):
    inputs = batch([9, 4])
    model.save_peft(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", lora_alpha=4)
    model.save(tmp_path / "same.ptd")
    eg.save_ptd(eg.load_ptd(tmp_path / "same.ptd") | {"__lora_alpha__": torch.tensor(4.0)}, tmp_path / "other.ptd")

    before = model(**inputs).loss
    expected = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")(**inputs).loss
    for path in ("adapter", "other.ptd"):
        with pytest.warns(UserWarning, match="rescaled"):
            model.load_adapter(tmp_path / path)
        assert_same(model(**inputs).loss, expected)
    model.load_adapter(tmp_path / "same.ptd")
    assert model(**inputs).loss == before != expected


def test_as_peft_follows_training_and_disturbs_nothing(tmp_path):
    model = eg.load(checkpoints.export("gpt2", tmp_path)).eval()
    inputs = batch([9, 4])
    random_state = torch.get_rng_state()
    view = model.as_peft()
    assert torch.equal(torch.get_rng_state(), random_state) and not view.training
    assert {id(each) for each in view.parameters() if each.requires_grad} == set(map(id, model.parameters()))
    randomize(model)
    expected = model(**inputs).loss
    assert_same(view(**inputs).loss, expected)

    stored = (tmp_path / "base/model.safetensors").read_bytes()
    assert_same(view.merge_and_unload()(**inputs).loss, expected.detach())
    assert model(**inputs).loss == expected and (tmp_path / "base/model.safetensors").read_bytes() == stored


def test_as_peft_attends_as_the_graph_does(tmp_path):
    model, inputs = randomize(eg.load(checkpoints.export("gemma", tmp_path))), batch([12, 7], "left")
    for parameter in model.parameters():
        parameter.detach().mul_(3)
    assert_same(model.as_peft()(**inputs).loss, model(**inputs).loss)


def test_as_peft_has_the_exports_dtype_and_merges_in_it(tmp_path):
    model, inputs = randomize(eg.load(checkpoints.export("qwen", tmp_path))), batch([9, 4])
    view, expected = model.as_peft(), model(**inputs).loss.detach()
    assert view.dtype is torch.float32
    merged = pickle.loads(pickle.dumps(copy.deepcopy(view))).merge_and_unload()
    assert type(merged) is hf.Qwen2ForCausalLM and {each.dtype for each in merged.parameters()} == {torch.float32}
    assert_same(merged(**inputs).loss, expected)
    assert_same(view(**inputs).loss.detach(), expected)


def test_another_adapter_in_as_peft_leaves_the_model_trainable(model, tmp_path):
    inputs = batch([6])
    model.save_peft(tmp_path / "earlier")
    earlier = model(**inputs).loss.detach()
    frozen, *trained = randomize(model).parameters()
    frozen.requires_grad_(False)
    view = model.as_peft()
    with view.disable_adapter():
        assert all(each.requires_grad for each in trained)
    view.load_adapter(tmp_path / "earlier", "earlier")
    view.add_weighted_adapter(["default", "earlier"], [1.0, 1.0], "a", "cat")
    view.set_adapter("earlier")
    assert_same(view(**inputs).loss.detach(), earlier)
    model(**inputs).loss.backward()
    assert all(each.grad.any() for each in trained) and not frozen.requires_grad


@pytest.mark.parametrize("name", ["qwen", "gpt2"])
def test_matrices_are_views_of_the_checkpoint(name, tmp_path):
    """One checkpoint is widened, and the other is misaligned."""
    model = eg.load(checkpoints.export(name, tmp_path))
    view = model.as_peft()
    inputs = batch([4])
    assert_same(view(**inputs).loss, model.eval()(**inputs).loss)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(tmp_path / "base") in line]
    matrices = [each for each in view.parameters() if not each.requires_grad and each.dim() == 2]
    assert len(matrices) > 4
    for matrix in matrices:
        assert any(int(start, 16) <= as_stored(matrix).data_ptr() < int(end, 16) for start, end in spans)


def test_eval_works_in_a_forked_child_without_the_extra(tmp_path):
    code = """
        import os, torch, executorch_go
        model = executorch_go.load(sys.argv[1])
        ids = torch.arange(3, 9)[None]
        if not os.fork():
            model.eval()(input_ids=ids, labels=ids).loss.backward()
            with torch.no_grad():
                model(input_ids=ids, labels=ids)
            os._exit(0)
        assert os.wait()[1] == 0
        assert not {"transformers", "peft", "executorch", "torch._dynamo"} & sys.modules.keys()
    """
    run_isolated(code, checkpoints.export("gpt2", tmp_path))
