"""What `from_pretrained` builds, and PEFT's own methods on it. A call that falls back on eager fails these tests."""

import copy
import os
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from checkpoints import WORDS, batch
from decoders import error_of
from published import ARCHITECTURES
from support import ROOT, contents, linux_only, steps_in
from twins import assert_alike, assert_close, lora, outcome, pair, plain, trained, write_llama

import executorch_go as eg
from executorch_go._hf.planned import graphs

pytestmark = pytest.mark.filterwarnings("error:executorch_go runs")
PROMPT = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "max_new_tokens": 6, "do_sample": False}


@pytest.fixture
def base(tmp_path):
    return write_llama(tmp_path / "base")


def loss_on(inputs):
    return lambda model: model(**inputs).loss


def logits_of(model):
    with torch.no_grad():
        return model(PROMPT["input_ids"]).logits


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sampled(4)
def test_an_architecture_follows_peft(name, tmp_path):
    """In float32, most from a 16-bit checkpoint, and in training mode with the base's own dropout."""
    config = ARCHITECTURES[name]()
    # OPT draws a number for each layer, which a plan does not, so their masks would differ.
    config.dropout = 0.0
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    models = [model.train() for model in pair(tmp_path, dtype=torch.float32)]
    for lengths in ([20, 11, 4], [2]):
        assert_alike(models, loss_on(batch(lengths)), atol=1e-4)


def test_it_is_the_model_that_peft_builds(base, capsys):
    ours, theirs = pair(base, lora(task_type="CAUSAL_LM", target_modules=["q_proj", "absent"]))
    assert type(ours) is type(theirs) and type(ours.get_base_model()) is hf.LlamaForCausalLM
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert [each.training for each in ours.modules()] == [each.training for each in theirs.modules()]
    assert ours.peft_config["default"].to_dict() == theirs.peft_config["default"].to_dict()
    assert ours.generation_config == theirs.generation_config
    ours.print_trainable_parameters(), theirs.print_trainable_parameters()
    first, second = capsys.readouterr().out.splitlines()
    assert first == second


@linux_only
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_frozen_weights_are_views_of_the_checkpoint(dtype, base):
    from executorch_go._hf.models.stored import as_stored

    model = eg.from_pretrained(base, lora(), dtype=dtype)
    model(**batch([9])).loss.backward()
    with open("/proc/self/maps") as maps:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if str(base) in line]
    for weight in (each for each in model.parameters() if not each.requires_grad):
        assert weight.dtype is (dtype or torch.float32)
        assert any(start <= as_stored(weight).data_ptr() < end for start, end in spans)


@pytest.mark.parametrize(
    "config",
    [
        lora(lora_dropout=0.3),
        lora(use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 3}),
        lora(use_dora=True, target_modules=["q_proj", "down_proj"]),
        lora(target_modules=["embed_tokens", "lm_head", "o_proj"]),
        lora(target_modules=["lm_head"]),
        lora(modules_to_save=["embed_tokens", "lm_head", "norm"]),
        lora(trainable_token_indices=[5, 9, 40]),
        peft.IA3Config(
            target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
        ),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids="dropout patterns dora tables head modules_to_save tokens ia3 prompt".split(),
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.sampled(4)
def test_an_adapter_follows_peft_in_training_and_evaluation(config, is_tied, tmp_path):
    models, inputs = pair(write_llama(tmp_path, tie_word_embeddings=is_tied), config), batch([12, 7])
    inputs["input_ids"][:, 2:5] = torch.tensor([5, 9, 40])
    assert_alike([each.train() for each in models], loss_on(inputs))
    with torch.no_grad():
        assert_close(*(each.eval()(**inputs).loss for each in models))


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.bfloat16, None), (torch.float16, None), (torch.float32, "bfloat16")]
)
def test_16_bits_are_near_float32(stored, dtype, tmp_path):
    from decoders import error_of

    base, config, inputs = write_llama(tmp_path, stored), lora(), batch([30, 9])
    ours, exact = eg.from_pretrained(base, config, dtype=dtype), plain(base, config, dtype=torch.float32)
    exact.load_state_dict(trained(ours), strict=False)
    assert error_of(*(list(outcome(each, loss_on(inputs)).values()) for each in (ours, exact))) < 0.08


def test_a_sequence_classifier(base, tmp_path):
    models = pair(base, lora(task_type="SEQ_CLS"), num_labels=3)
    inputs = batch([9, 4, 6]) | {"labels": torch.tensor([2, 0, 1])}
    assert_alike(models, loss_on(inputs))
    assert steps_in(lambda: models[0](**inputs))
    models[0].save_pretrained(tmp_path / "adapter")
    assert_alike([eg.from_pretrained(tmp_path / "adapter"), models[1]], loss_on(inputs))


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (lora(trainable_token_indices=[WORDS, WORDS + 1]), {}),
        (lora(modules_to_save=["embed_tokens", "lm_head"]), {"vocab_size": WORDS + 2}),
    ],
)
def test_new_tokens(config, options, base, tmp_path):
    ours = eg.from_pretrained(base, config, **options)
    resized = hf.AutoModelForCausalLM.from_pretrained(base)
    resized.resize_token_embeddings(WORDS + 2)
    ours.save_pretrained(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(resized, tmp_path / "adapter", is_trainable=True)
    ids = torch.tensor([[4, WORDS, 7, WORDS + 1, 9]])
    for model in (ours, eg.from_pretrained(tmp_path / "adapter")):
        assert_alike([model, theirs], loss_on({"input_ids": ids, "labels": ids}))


def test_a_saved_adapter_goes_on_training(base, tmp_path):
    theirs = plain(base, lora(task_type="CAUSAL_LM", lora_alpha=3))
    theirs.save_pretrained(tmp_path / "adapter")
    for ours in (eg.from_pretrained(tmp_path / "adapter"), eg.from_pretrained(base, tmp_path / "adapter")):
        assert_alike([ours, theirs], loss_on(batch([8])))


def test_switching_and_disabling_adapters_records_nothing(base, tmp_path, monkeypatch):
    models, inputs = [each.eval() for each in pair(base)], batch([8, 5])
    plain(base, lora()).save_pretrained(tmp_path / "other")
    assert_alike(models, loss_on(inputs))
    monkeypatch.setattr(graphs, "joint_program", lambda *_: pytest.fail("it records"))
    for model in models:
        model.load_adapter(tmp_path / "other", "other")
        model.set_adapter("other")
    assert_alike(models, loss_on(inputs))
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_close(*(each(**inputs).loss for each in models))
    for model in models:
        model.set_adapter("default")
    assert_alike(models, loss_on(inputs))


@pytest.mark.parametrize(
    "config", [lora(modules_to_save=["embed_tokens", "lm_head"]), lora(trainable_token_indices=[5, 6])]
)
def test_a_disabled_adapter_gives_the_base_whatever_it_holds(config, base):
    model = eg.from_pretrained(base, config)
    for parameter in trained(model).values():
        parameter.detach().normal_(std=0.3)
    with model.disable_adapter():
        outputs = model(PROMPT["input_ids"], labels=PROMPT["input_ids"])
    assert_close(outputs.logits.detach(), logits_of(hf.AutoModelForCausalLM.from_pretrained(base)))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_generating_merging_and_saving_leave_the_checkpoint_alone(stored, tmp_path):
    base = write_llama(tmp_path / "base", stored)
    before, (ours, theirs) = contents(base), pair(base, dtype=torch.float32)
    assert torch.equal(ours.generate(**PROMPT), theirs.generate(**PROMPT))
    expected = logits_of(theirs)
    assert_close(logits_of(ours), expected)
    ours.merge_adapter()
    assert_close(logits_of(ours), expected)
    ours.unmerge_adapter()
    assert_close(logits_of(ours), expected)

    ours.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(logits_of(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), expected)
    assert contents(base) == before


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_base(bits, base, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    config, inputs = lora(), batch([9, 6])
    ours = eg.from_pretrained(base, config, bits=bits)
    (kept,) = (tmp_path / "cache").rglob("*.ptd")
    expected = eg.quantize(eg.export(base, tmp_path / "run", progress=False), bits=bits, progress=False).path
    assert kept.read_bytes() == expected.read_bytes()
    expanded = hf.AutoModelForCausalLM.from_pretrained(base)
    expanded.load_state_dict(eg.load_ptd(expected))
    theirs = peft.get_peft_model(expanded, config)
    theirs.load_state_dict(trained(ours), strict=False)

    assert_alike([ours, theirs], loss_on(inputs))
    assert steps_in(lambda: ours(**inputs).loss)["product"]
    assert torch.equal(ours.generate(**PROMPT), theirs.generate(**PROMPT))
    ours.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(logits_of(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), logits_of(theirs))

    stamp = kept.stat().st_mtime_ns
    eg.from_pretrained(base, lora(), bits=bits)
    assert kept.stat().st_mtime_ns == stamp
    eg.from_pretrained(write_llama(base), lora(), bits=bits)
    (renewed,) = (tmp_path / "cache").rglob("*.ptd")
    assert renewed.read_bytes() != expected.read_bytes()


def test_a_stored_weight_moves_and_converts_while_an_output_is_alive(tmp_path):
    model = eg.from_pretrained(write_llama(tmp_path, torch.bfloat16, tie_word_embeddings=True), lora(), dtype="float32")
    ids = batch([5])["input_ids"]
    logits = model(ids).logits
    assert torch.equal(model.to("cpu").float()(ids).logits, logits)
    assert_close(model.bfloat16()(ids).logits.float(), logits, atol=0.15)
    assert repr(model.get_input_embeddings().weight).endswith("dtype=torch.bfloat16)")


def test_a_copy_is_a_model_of_its_own(base):
    (ours, theirs), inputs = pair(base), batch([7])
    ours(**inputs)
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    for parameter in trained(ours).values():
        parameter.detach().zero_()
    for each in copies:
        assert_alike([each, theirs], loss_on(inputs))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {}, "no adapter_config.json; .* give a LoraConfig"),
        (({"r": 8},), {}, "must be a LoraConfig or an adapter's folder, not dict"),
        ((lora(),), {"bits": 3}, "bits must be 4 or 8"),
        ((lora(),), {"dtype": "int8"}, "dtype must be one of"),
        ((lora(),), {"memory_limit": "much"}, "memory_limit"),
        ((lora(),), {"num_lables": 3}, "'num_lables' is neither an option"),
        ((lora(task_type="SEQ_2_SEQ_LM"),), {}, "task type"),
        ((lora(target_modules=["qproj"]),), {}, "its linear layers are 'down_proj'"),
    ],
)
def test_bad_arguments(arguments, options, message, base):
    with pytest.raises(eg.Error, match=message):
        eg.from_pretrained(base, *arguments, **options)


@linux_only
@pytest.mark.slow
def test_two_processes_under_accelerate_match_one(base):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, ROOT / "tests/distributed_peft_job.py", base], check=True, timeout=300, env=environment)


@pytest.mark.slow
def test_float16_gives_float16_to_a_head_of_any_size(tmp_path):
    models, inputs = pair(write_llama(tmp_path, torch.float16, vocab_size=2**15)), batch([9, 4])
    ours, theirs = (list(outcome(model, lambda model: model(**inputs).loss * 1024).values()) for model in models)
    assert error_of(ours, theirs) < 0.02
    assert models[0](inputs["input_ids"]).logits.dtype is torch.float16


@pytest.mark.slow
def test_dora_on_a_layer_of_real_width(tmp_path):
    config, inputs = lora(use_dora=True, target_modules=["down_proj"]), batch([9, 4])
    assert_alike(pair(write_llama(tmp_path, intermediate_size=300), config), lambda model: model(**inputs).loss)
