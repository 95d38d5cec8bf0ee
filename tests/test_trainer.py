"""A loaded model under transformers' Trainer."""

import importlib
import json
import shutil

import checkpoints
import peft
import pytest
import torch
import transformers as hf
from checkpoints import batch, peft_twin
from safetensors.torch import load_file
from support import FORMATS, assert_same

import executorch_go as eg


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
    best = load_file(f"{running.state.best_model_checkpoint}/adapter_model.safetensors")
    assert all(torch.equal(each, best[name.replace(".default", "")]) for name, each in model.named_parameters())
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


@pytest.mark.slow
def test_each_side_resumes_from_the_others_checkpoint(run, model, tmp_path):
    twin, fresh_twin = (peft_twin(model, tmp_path / "adapter") for _ in range(2))
    trainer(model, tmp_path / "ours").train()
    trainer(twin, tmp_path / "theirs").train()
    expected = model.state_dict()
    for resumed, origin in ((eg.load(run), "theirs"), (fresh_twin, "ours")):
        trainer(resumed, tmp_path / "resumed").train(resume_from_checkpoint=str(tmp_path / origin / "checkpoint-2"))
        trained = {name: each.detach() for name, each in resumed.named_parameters() if each.requires_grad}
        # An optimizer's state goes by this order.
        assert list(trained) == list(expected)
        torch.testing.assert_close(trained, dict(expected), rtol=0, atol=2e-3)

    inputs = batch([7, 5])
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours/checkpoint-4")
    assert_same(opened(**inputs).loss, model(**inputs).loss.detach())


def stored_run(folder):
    """The run that tests/data/formats/trainer_1 is the middle of. That folder is never made again."""
    model = eg.load(FORMATS / "export_1/run", FORMATS / "export_1/base")
    arguments = hf.TrainingArguments(
        folder, max_steps=4, save_steps=2, learning_rate=0.02, per_device_train_batch_size=2, use_cpu=True
    )
    data = [{"input_ids": row, "labels": row} for row in torch.arange(3, 35).reshape(4, 8)]
    return hf.Trainer(model, arguments, train_dataset=data)


def test_the_stored_checkpoint_resumes_and_is_replaced_whole(tmp_path):
    resumed, loaded = stored_run(tmp_path / "resumed"), stored_run(tmp_path / "loaded").model
    resumed.train(resume_from_checkpoint=str(FORMATS / "trainer_1"))
    loaded.load_adapter(FORMATS / "trainer_1")
    torch.testing.assert_close(loaded.state_dict(), load_file(FORMATS / "trainer_1/model.safetensors"), rtol=0, atol=0)

    reused = shutil.copytree(FORMATS / "trainer_1", tmp_path / "whole/checkpoint-2")
    whole = stored_run(tmp_path / "whole")
    whole.train()
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=2e-3)
    assert not (reused / "model.safetensors").exists() and (reused / "adapter_config.json").exists()


def test_saving_into_a_checkpoint_of_a_base_keeps_that(model, tmp_path):
    before = (tmp_path / "base/model.safetensors").read_bytes()
    model.save_pretrained(tmp_path / "base", state_dict=model.state_dict())
    assert (tmp_path / "base/model.safetensors").read_bytes() == before
    assert json.loads((tmp_path / "base/adapter_config.json").read_text())["lora_alpha"] == 16
    with pytest.raises(eg.Error, match="own weights"):
        model.save_pretrained(
            tmp_path / "other", state_dict={name: each + 1 for name, each in model.state_dict().items()}
        )
    with pytest.raises(eg.Error, match="one adapter"):
        model.load_adapter(tmp_path / "base", "second")


@pytest.mark.parametrize(
    ("name", "column", "message"),
    [
        ("llama", {"position_ids": [0, 1, 0, 1]}, "packed documents"),
        ("llama", {"pixel_values": [0.5]}, "no input 'pixel_values'"),
        ("gpt2", {"token_type_ids": [0, 0, 0, 0]}, "token_type_ids would change"),
    ],
)
def test_a_column_that_changes_the_loss_is_not_dropped(name, column, message, tmp_path):
    arguments = hf.TrainingArguments(tmp_path / "out", use_cpu=True)
    data = [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, -100, 8], **column}]
    with pytest.raises(eg.Error, match=message):
        hf.Trainer(eg.load(checkpoints.export(name, tmp_path)), arguments, train_dataset=data).train()


def test_data_parallel_is_told_to_use_torchrun(model, monkeypatch):
    replicating = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(replicating, "_broadcast_coalesced_reshape", lambda tensors, devices, *_, **__: [tensors] * 2)
    with pytest.raises(eg.Error, match="torchrun"):
        replicating.replicate(model, [0, 1])
