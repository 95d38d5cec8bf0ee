"""Padding is skipped, and changes no result. A pad token whose embedding is NaN shows that nothing has read it."""

import pytest
import torch
import transformers as hf
from checkpoints import batch
from published import ARCHITECTURES
from support import declined_in, steps_in
from trl.trainer.utils import add_fused_lm_head
from twins import assert_alike, assert_close, lora, outcome, pair, trained, write_llama

import executorch_go as eg

pytestmark = pytest.mark.filterwarnings("error:executorch_go runs")
LENGTHS = [70, 3, 37, 1, 20]


def loss_on(inputs):
    return lambda model: model(**inputs).loss


def poisoned(inputs, model):
    """The same batch as embeddings."""
    embeddings = model.get_input_embeddings()(inputs["input_ids"]).detach()
    embeddings[inputs["attention_mask"] == 0] = torch.nan
    return inputs | {"input_ids": None, "inputs_embeds": embeddings}


def padded(side):
    inputs = batch(LENGTHS, side)
    # A row's first token would be predicted from padding.
    inputs["labels"][torch.arange(len(LENGTHS)), inputs["attention_mask"].argmax(1)] = -100
    return inputs


def assert_skips(models, inputs, compute=loss_on, **tolerances):
    ours, theirs = models
    given = poisoned(inputs, theirs)
    assert_close(outcome(ours, compute(given)), outcome(theirs, compute(inputs)), **tolerances)
    assert not declined_in(lambda: outcome(ours, compute(given)))


@pytest.mark.parametrize("name", ["phi-3", "Qwen3", "Gemma 3", "GPT-2", "GPT-NeoX", "BLOOM"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_architecture_skips_padding_on_either_side(name, tmp_path):
    config = ARCHITECTURES[name]()
    config.max_position_embeddings = 128
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    models = pair(tmp_path, dtype=torch.float32)
    for side in ("right", "left"):
        assert_skips(models, padded(side), atol=1e-4)


@pytest.mark.parametrize("config", [lora(lora_dropout=0.3), lora(r=600), lora(use_dora=True), lora(lora_bias=True)])
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_skips_padding(config, tmp_path):
    assert_skips([model.train() for model in pair(write_llama(tmp_path), config)], padded("right"), atol=1e-4)


def test_trl_skips_padding_and_scores_only_labels(tmp_path):
    models, inputs = pair(write_llama(tmp_path)), padded("right") | {"fused_lm_head": True}
    inputs["labels"][:, :9] = -100
    for model in models:
        add_fused_lm_head(model.get_base_model(), outputs=("log_probs", "entropy"))
    assert_skips(models, inputs, lambda given: lambda model: model(**given).log_probs, atol=1e-4)


@pytest.mark.parametrize("bits", [None, 4])
def test_an_export_skips_padding(bits, tmp_path):
    base = write_llama(tmp_path / "base")
    run = eg.export(base, tmp_path / "run", progress=False)
    inputs = padded("right")
    if bits:
        eg.quantize(run, progress=False)
    ours = eg.load(run)
    for each in ours.parameters():
        each.detach().normal_(std=0.1)
    together = outcome(ours, loss_on(inputs))

    count = (inputs["labels"][:, 1:] != -100).sum()
    rows = [{name: each[None, row, :length] for name, each in inputs.items()} for row, length in enumerate(LENGTHS)]
    apart = outcome(ours, lambda model: sum(model(**row, num_items_in_batch=count).loss for row in rows))
    assert_close(together, apart)
    assert "live_tokens" in steps_in(lambda: ours(**inputs))


def test_padding_that_a_label_depends_on_is_computed(tmp_path):
    models = pair(write_llama(tmp_path))
    with_holes, all_labelled = padded("right"), padded("right")
    with_holes["attention_mask"][0, 5:30] = 0
    all_labelled["labels"] = all_labelled["input_ids"]
    for inputs in (batch(LENGTHS, "left"), with_holes, all_labelled):
        assert_alike(models, loss_on(inputs))


def test_attention_in_both_directions_keeps_what_follows_the_last_label(tmp_path):
    base = write_llama(tmp_path, is_causal=False)
    models, inputs = pair(base), padded("right") | {"fused_lm_head": True}
    inputs["labels"][:, 9:] = -100
    for model in models:
        add_fused_lm_head(model.get_base_model())
    assert_skips(models, inputs)


def test_a_batch_with_no_label(tmp_path):
    model, inputs = (
        eg.load(eg.export(write_llama(tmp_path / "base"), tmp_path / "run", progress=False)),
        padded("right"),
    )
    inputs["labels"][:] = -100
    assert not any(each.any() for each in outcome(model, loss_on(inputs)).values())


def test_logits_of_padding_are_computed_when_they_are_read(tmp_path):
    models = [model.train() for model in pair(write_llama(tmp_path), lora(lora_dropout=0.3))]
    inputs = padded("right")
    for _ in range(2):
        assert_alike(models, lambda model: (outputs := model(**inputs)).loss + outputs.logits.square().mean())


def test_logits_that_are_read_after_the_step_are_right_for_real_tokens(tmp_path):
    (ours, theirs), inputs = pair(write_llama(tmp_path)), padded("right")
    outputs, is_real = ours(**inputs), inputs["attention_mask"].bool()
    outputs.loss.backward()
    torch.optim.SGD(trained(ours).values(), 1).step()
    with pytest.warns(UserWarning, match="right only for the real tokens"):
        assert_close(outputs.logits[is_real], theirs(**inputs).logits[is_real])


def test_trained_embeddings_get_their_gradient(tmp_path):
    assert_alike(pair(write_llama(tmp_path), lora(modules_to_save=["embed_tokens"])), loss_on(padded("right")))
