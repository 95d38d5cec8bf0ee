"""The model of an export's folder: its calls, Trainer, adapters and as_peft."""

import copy
import json
import pickle

import checkpoints
import pytest
import torch
import transformers as hf
from checkpoints import batch, peft_twin, randomize
from safetensors.torch import load_file
from support import assert_same, run_isolated

import executorch_go as eg


@pytest.fixture
def run(tmp_path):
    return checkpoints.export("llama", tmp_path)


@pytest.fixture
def model(run):
    return randomize(eg.load(run))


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
        ({"position_ids": torch.arange(3)}, "no input 'position_ids'"),
        ({"attention_mask": torch.ones(1, 3)}, r"one shape.*attention_mask is \[1, 3\]"),
        ({"labels": torch.ones(2, 3)}, "labels must hold integers"),
        (batch([3] * 5), "5 rows of 3 tokens.*--max-batch 4 and --max-length 16"),
        (batch([17]), "1 rows of 17 tokens"),
    ],
)
def test_bad_calls(change, message, model):
    with pytest.raises(eg.Error, match=message):
        model(**(batch([3, 3]) | change))


def rows(count):
    """Of unlike lengths, so that the mean of the batches' means is not the mean of the tokens."""
    generator = torch.Generator().manual_seed(count)
    lengths = torch.randint(2, 17, (count,), generator=generator).tolist()
    return [
        {"input_ids": torch.randint(3, checkpoints.WORDS, (length,), generator=generator), "text": "unused"}
        for length in lengths
    ]


def collate(features):
    assert all(feature.keys() == {"input_ids"} for feature in features)
    ids = torch.nn.utils.rnn.pad_sequence([feature["input_ids"] for feature in features], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.where(ids != 0, -100)}


def trainer(model, folder, **settings):
    arguments = hf.TrainingArguments(
        folder,
        max_steps=4,
        learning_rate=0.02,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=3,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    return hf.Trainer(model, arguments, data_collator=collate, train_dataset=rows(16), eval_dataset=rows(6))


def history(trainer):
    trainer.train()
    return [
        entry[key] for entry in trainer.state.log_history for key in ("loss", "grad_norm", "eval_loss") if key in entry
    ]


def test_trainer_follows_peft(model, tmp_path):
    twin = peft_twin(model, tmp_path / "adapter")
    running = trainer(model, tmp_path / "ours", greater_is_better=True, load_best_model_at_end=True)
    ours = history(running)
    best = load_file(f"{running.state.best_model_checkpoint}/model.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), best, rtol=0, atol=0)
    assert len(ours) == 10 and ours == pytest.approx(history(trainer(twin, tmp_path / "theirs")), rel=1e-3)


def test_trainer_resumes_exactly_with_dropout(tmp_path):
    run = checkpoints.export("gpt2", tmp_path)
    whole, resumed, loaded = (eg.load(run) for _ in range(3))
    trainer(whole, tmp_path / "whole").train()
    trainer(resumed, tmp_path / "resumed").train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    loaded.load_adapter(tmp_path / "whole/checkpoint-4")
    for other in (resumed, loaded):
        torch.testing.assert_close(other.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert all(parameter.any() for parameter in whole.parameters())


def test_trainer_takes_another_program_with_named_inputs(run, tmp_path):
    plain = eg.load(run / "train.pte", run)
    assert type(plain) is eg.Model
    running = trainer(plain, tmp_path / "out", remove_unused_columns=False, label_names=["labels"])
    running.data_collator = lambda features: collate([{"input_ids": feature["input_ids"]} for feature in features])
    assert len(history(running)) == 10
    with pytest.raises(TypeError, match="needs the lora_alpha"):
        plain.save_peft(tmp_path / "adapter")
    with pytest.raises(eg.Error, match="export's folder"):
        plain.as_peft()


def test_another_alpha_is_rescaled(model, tmp_path):
    inputs = batch([9, 4])
    model.save_peft(tmp_path / "adapter")
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 4}))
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
        assert any(int(start, 16) <= matrix.data_ptr() < int(end, 16) for start, end in spans)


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
