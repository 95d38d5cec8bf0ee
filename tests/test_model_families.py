"""Recurrences, mixtures of experts and models with a vision tower, from a checkpoint to a merged one."""

import functools
import json
import subprocess
import sys
import warnings

import datasets
import peft
import pytest
import survey_models
import tiny_models
import torch
import transformers as hf
import trl
from safetensors.torch import load_file, save_file
from support import steps_in
from survey_models import Verdict, batch_of, errors, own_loss, peft_twin, step, take_adapter
from test_datasets import tokenizer_with
from test_export import trained_by_executorch
from test_trl import COMMON, assert_train_alike

import executorch_go as eg
from executorch_go._cli import main

pytestmark = pytest.mark.filterwarnings("error:executorch_go runs")
FAMILIES = [
    *("qwen3_5", "olmoe", "granitemoe", "mistral3", "qwen3_moe", "gemma3n_text", "granitemoehybrid", "lfm2"),
    *("gpt_oss", "mixtral", "nemotron_h", "olmo_hybrid", "qwen3_5_moe_text", "deepseek_v3", "gemma4", "qwen3_vl"),
    # It has linear layers that text never reaches.
    "bart",
]
PADDED = ((70, 31, 9), "right")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    verbosity = hf.logging.get_verbosity()
    yield
    hf.logging.set_verbosity(verbosity)


def lora(**fields):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | fields)


def write(model_type, tmp_path, **fields):
    base = tiny_models.write(model_type, tmp_path / "base")
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | fields))
    return base


def load_base(model_type, folder):
    return tiny_models.auto_class(model_type).from_pretrained(folder, attn_implementation="eager")


def pair(model_type, base, config=None, **options):
    twin = peft_twin(model_type, base, config or lora())
    ours = eg.from_pretrained(base, config or lora(), **options).eval()
    take_adapter(ours, twin)
    return ours, twin


def assert_follows(ours, twin, compute, their_compute=None, loss=1e-4, gradient=1e-3):
    off = errors(step(ours, lambda: compute(ours)), step(twin, lambda: (their_compute or compute)(twin)))
    assert off[0] <= loss and off[1] <= gradient, off


def on(lengths, side="right"):
    return functools.partial(own_loss, batch=batch_of(lengths, side))


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.sampled(8)
def test_a_family_follows_peft_in_an_export_and_under_from_pretrained(model_type):
    row = survey_models.survey(model_type)
    assert (row.exported.verdict, row.planned.verdict) == (Verdict.RIGHT, Verdict.RIGHT), row


@pytest.mark.slow
def test_a_type_that_has_no_graph_is_refused_plainly_and_runs_in_eager():
    row = survey_models.survey("mamba")
    assert (row.exported.verdict, row.planned.verdict) == (Verdict.REFUSED, Verdict.EAGER), row


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "granitemoehybrid", "lfm2", "mamba2"])
@pytest.mark.sampled(4)
def test_packed_documents_do_not_see_each_other(model_type, tmp_path):
    config = lora(target_modules=["in_proj"] if model_type == "mamba2" else "all-linear")
    ours, twin = pair(model_type, write(model_type, tmp_path), config)
    documents = [torch.randint(20, 90, (1, length)) for length in (3, 61, 70, 2, 9)]
    positions = torch.cat([torch.arange(each.shape[1]) for each in documents])[None]

    def packed(model, **options):
        return model(input_ids=torch.cat(documents, dim=1), position_ids=positions, **options).logits.sin().mean()

    def apart(model):
        return torch.cat([model(input_ids=each, use_cache=False).logits for each in documents], dim=1).sin().mean()

    assert_follows(ours, twin, packed, apart, loss=1e-6)
    ours.train().gradient_checkpointing_enable()
    with pytest.warns(UserWarning, match="in eager PyTorch"):
        assert_follows(ours, twin, functools.partial(packed, output_hidden_states=True), apart, loss=1e-6)


@pytest.mark.slow
def test_packed_documents_are_refused_where_a_state_cannot_be_reset(tmp_path):
    warnings.filterwarnings("ignore", "executorch_go runs")
    model = eg.from_pretrained(write("jamba", tmp_path), lora(target_modules=["q_proj"]))
    ids = torch.randint(20, 90, (1, 4))
    assert model(input_ids=ids, position_ids=torch.tensor([[0, 1, 2, 3]])).logits.isfinite().all()
    with pytest.raises(eg.Error, match="give each document a row of its own"):
        model(input_ids=ids, position_ids=torch.tensor([[0, 1, 0, 1]]))


@pytest.mark.slow
def test_a_model_that_another_process_unpickles_keeps_documents_apart(tmp_path):
    model = eg.from_pretrained(write("lfm2_moe", tmp_path), lora()).eval()
    packed = {"input_ids": torch.randint(20, 90, (1, 6)), "position_ids": torch.tensor([[0, 1, 2] * 2])}
    torch.save((model, packed, model(**packed).logits.detach()), "model.pt")
    script = (
        "import torch, warnings; warnings.filterwarnings('error', 'executorch_go runs');"
        "model, packed, logits = torch.load('model.pt', weights_only=False);"
        "torch.testing.assert_close(model(**packed).logits, logits, atol=1e-4, rtol=1e-4)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_a_plain_model_of_the_same_type_still_compiles_whole(tmp_path):
    base, ids = write("lfm2", tmp_path), torch.randint(20, 90, (1, 6))
    eg.from_pretrained(base, lora())
    plain = load_base("lfm2", base)
    compiled = torch.compile(plain, fullgraph=True, backend="eager")
    torch.testing.assert_close(*(each(ids, use_cache=False).logits for each in (compiled, plain)))


def test_a_field_of_the_text_model_can_be_set(tmp_path):
    model = eg.from_pretrained(write("qwen3_5_moe", tmp_path), lora(), output_router_logits=True)
    assert model.config.output_router_logits


@pytest.mark.slow
def test_a_trained_convolution_and_decay_get_their_gradients(tmp_path):
    ours, twin = pair("qwen3_5_text", write("qwen3_5_text", tmp_path))
    for model in (ours, twin):
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.endswith(("conv1d.weight", "A_log", "dt_bias")))
    assert_follows(ours, twin, on(*PADDED))


@pytest.mark.slow
def test_gemma_3n_clamps_its_frozen_coefficients_in_training(tmp_path):
    ours, twin = pair("gemma3n_text", write("gemma3n_text", tmp_path, altup_coef_clip=0.05))
    unclamped = on(*PADDED)(ours)
    assert_follows(ours.train(), twin.train(), on(*PADDED))
    assert abs(on(*PADDED)(ours) - unclamped) > 1e-3


@pytest.mark.parametrize("model_type", ["olmoe", "qwen3_5_moe_text"])
@pytest.mark.sampled(2)
def test_the_routers_loss_is_transformers(model_type, tmp_path):
    base = write(model_type, tmp_path, output_router_logits=True, router_aux_loss_coef=2.0)
    ours, twin = pair(model_type, base)
    batch = batch_of(*PADDED)
    assert_follows(ours, twin, on(*PADDED))
    assert_follows(ours, twin, lambda model: model(**batch).aux_loss)
    outputs, wanted = (model(**batch) for model in (ours, twin))
    torch.testing.assert_close(outputs.logits, wanted.logits, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(outputs.router_logits, wanted.router_logits, rtol=1e-3, atol=1e-4)

    exported = eg.load(eg.export(base, "run", rank=4, alpha=8, max_length=80, progress=False))
    take_adapter(exported, twin)
    assert_follows(exported, twin, on(*PADDED))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"padding_free": True, "max_length": None}])
def test_trl_adds_the_routers_loss(options, tmp_path):
    base = write("olmoe", tmp_path, router_aux_loss_coef=1.0)
    data = datasets.Dataset.from_dict({"input_ids": [torch.randint(20, 90, (5 + n,)).tolist() for n in range(8)]})
    settings = trl.SFTConfig("out", **COMMON, bf16=False, **options)

    def make_trainer(model):
        return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer_with())

    assert_train_alike(pair("olmoe", base), make_trainer, ["loss", "aux_loss", "grad_norm"])


def test_experts_are_read_in_place_and_by_their_own_tokens(tmp_path):
    config = lora(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj", "gate"])
    ours, twin = pair("olmoe", write("olmoe", tmp_path), config)
    assert_follows(ours, twin, on(*PADDED))
    with torch.profiler.profile(record_shapes=True) as profile:
        on(*PADDED)(ours).backward()
        ours.generate(torch.randint(20, 90, (1, 5)), max_new_tokens=2)
    # Only the logits are tiled, though the router's gradient is much wider than its scores.
    steps = steps_in(lambda: on(*PADDED)(ours).backward())
    assert steps["experts"] == 8 and steps["tiles"] == 1
    stacks = [each for name, each in ours.named_parameters() if name.endswith(("gate_up_proj", "down_proj"))]
    assert stacks and all(repr(each.detach()).startswith("StoredWeight") for each in stacks)
    assert not any(
        list(each.shape) in event.input_shapes for each in stacks for event in profile.events() if "mm" in event.name
    )

    prompt = torch.randint(20, 90, (2, 7))
    assert torch.equal(*(model.generate(prompt, max_new_tokens=6, do_sample=False) for model in (ours, twin)))
    with ours.disable_adapter(), twin.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(on(*PADDED)(ours), on(*PADDED)(twin))


@pytest.mark.slow
def test_an_exports_adapter_for_experts_opens_in_peft_and_again_here(tmp_path):
    run = eg.export(write("mixtral", tmp_path), "run", target_modules=["w1", "w3", "gate"], progress=False)
    model = eg.load(run)
    for weight in model.parameters():
        weight.detach().normal_(std=0.1)
    model.save_peft("adapter")
    twin = peft.PeftModel.from_pretrained(load_base("mixtral", "base"), "adapter", is_trainable=True)
    again = eg.load(run)
    again.load_adapter("adapter")
    for each in (model, model.as_peft(), again):
        assert_follows(each, twin.eval(), on(*PADDED))


@pytest.mark.parametrize("model_type", ["granitemoe", "olmoe", "gpt_oss", "qwen3_5", "mistral3", "gemma3n_text"])
@pytest.mark.sampled(6)
def test_a_quantized_base_trains_and_merges_as_its_expanded_weights(model_type, tmp_path):
    base = write(model_type, tmp_path)
    experts = [
        name for name in ("experts.gate_up_proj", "experts.down_proj") if "moe" in model_type or "oss" in model_type
    ]
    config = lora(target_modules=["q_proj", "o_proj"], target_parameters=experts or None)
    run = eg.export(base, "run", target_modules=["q_proj"], max_length=80, progress=False)
    packed = eg.quantize(run, bits=8, progress=False).path
    left_whole = [
        key for key in eg.load_ptd(packed) if f"executorch_go.packed:{key}".encode() not in packed.read_bytes()
    ]
    assert not [key for key in left_whole if ("experts" in key or "_linear" in key) and "bias" not in key]

    ours = eg.from_pretrained(base, config, bits=8).eval()
    # Its own state dict has the expanded weights.
    twin = peft_twin(model_type, base, config)
    take_adapter(ours, twin)
    exact = step(twin, lambda: on(*PADDED)(twin))
    assert eg.load(run)(**batch_of(*PADDED)).loss.item() == pytest.approx(exact[0], rel=0.1)
    outcome = step(ours, lambda: on(*PADDED)(ours))
    ours.save_pretrained("adapter")
    twin.load_state_dict({name: each.clone() * 1 for name, each in ours.state_dict().items()})
    assert_follows(ours, twin, on(*PADDED))
    assert errors(outcome, exact)[1] > 1e-3

    assert main(["merge", "adapter", "merged"]) == 0
    merged = load_base(model_type, "merged")
    assert on(*PADDED)(merged).item() == pytest.approx(outcome[0], abs=1e-4)
    if model_type == "olmoe":
        assert load_file("merged/model.safetensors").keys() == load_file(base / "model.safetensors").keys()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("model_type", ["qwen3_next", "granitemoehybrid"])
@pytest.mark.sampled(6)
def test_in_16_bits_it_is_as_near_to_float32_as_peft(model_type, dtype, tmp_path):
    # With all experts chosen, rounding cannot change a choice.
    base = write(model_type, tmp_path, num_experts_per_tok=4)
    own = {} if dtype == "autocast" else {"dtype": dtype}
    ours, exact = pair(model_type, base, **own)
    rounded = peft_twin(model_type, base, lora(), experts_implementation="eager", **own)

    def compute(model):
        with torch.autocast("cpu", enabled=dtype == "autocast"):
            return on(*PADDED)(model)

    wanted = step(exact, lambda: on(*PADDED)(exact))
    off = [errors(step(model, functools.partial(compute, model)), wanted)[1] for model in (ours, rounded)]
    assert off[0] < 2 * off[1]


@pytest.mark.parametrize("model_type", ["qwen3_next", "granitemoehybrid", "gemma3n_text", "mistral3"])
@pytest.mark.sampled(4)
@pytest.mark.slow
def test_under_the_least_memory_limit_the_gradients_are_the_same(model_type, tmp_path):
    run = eg.export(write(model_type, tmp_path), "run", progress=False)
    free, batch = eg.load(run), batch_of([160] * 24)
    for weight in free.parameters():
        weight.detach().normal_(std=0.05)
    with pytest.raises(eg.Error, match="at least") as refusal:
        eg.load(run, memory_limit=1)(**batch)
    limited = eg.load(run, memory_limit=int(str(refusal.value).partition("at least ")[2].split()[0]))
    take_adapter(limited, free)
    runs = [steps_in(functools.partial(model, **batch)).total() for model in (free, limited)]
    assert runs[1] > runs[0]
    assert_follows(limited, free, lambda model: model(**batch).loss, loss=0, gradient=0)


def test_a_checkpoint_that_lacks_part_of_an_expert_is_refused(tmp_path):
    path = write("olmoe", tmp_path) / "model.safetensors"
    weights = {key: each.clone() for key, each in load_file(path).items()}
    for lacking, words in (("3.up_proj", "lack a part of some expert"), ("3.down_proj", "do not add up to")):
        save_file({key: each for key, each in weights.items() if lacking not in key}, path, {"format": "pt"})
        with pytest.raises(eg.Error, match=words):
            eg.from_pretrained(path.parent, lora())


@pytest.mark.parametrize(("model_type", "why"), [("olmoe", "mixture of experts"), ("qwen3_5", "'linear_attention'")])
@pytest.mark.sampled(2)
@pytest.mark.slow
def test_train_says_at_its_start_what_cannot_be_shipped(model_type, why, tmp_path, capsys):
    tokenizer_with().save_pretrained(write(model_type, tmp_path))
    (tmp_path / "facts.csv").write_text("prompt,completion\ncat?,007\ndog?,None\n")
    assert main("train base facts.csv adapter --max-steps 3 --target-modules q_proj gate_proj up_proj".split()) == 0
    before_training = capsys.readouterr().out.partition("Training at")[0]
    assert "`ship` cannot take a model of type" in before_training and why in before_training
    assert main("chat adapter --prompt cat? --max-new-tokens 3".split()) == 0
    assert main("merge adapter merged".split()) == 0
    assert ("only the text model" in capsys.readouterr().out) == (model_type == "qwen3_5")

    run = eg.export("base", "run", max_length=8, progress=False)
    eg.load(run).save_peft("exported")
    for given in (["adapter"], ["run", "exported"]):
        with pytest.raises(eg.Error, match=f"^cannot ship a model of type '{model_type}.*{why}"):
            eg.ship(*given, "device", progress=False)
    assert main(["convert", "run", "all.ptd"]) != 0 and "executorch_go::" in capsys.readouterr().err
    assert not (tmp_path / "device").exists() and not (tmp_path / "all.ptd").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "notice"),
    [("gemma3n_text", "lacks 'aten::erfinv"), ("dbrx", "may not take"), ("mistral3", None), ("lfm2", None)],
)
def test_train_names_what_else_would_stop_ship(model_type, notice, tmp_path, capsys):
    if model_type == "dbrx":
        warnings.filterwarnings("ignore", "executorch_go runs")
    tokenizer_with().save_pretrained(write(model_type, tmp_path))
    (tmp_path / "facts.csv").write_text("prompt,completion\ncat?,007\ndog?,None\n")
    assert main("train base facts.csv adapter --max-steps 1".split()) == 0
    said = capsys.readouterr().out
    assert notice in said if notice else "`ship`" not in said
    assert main("chat adapter --prompt cat? --max-new-tokens 3".split()) == 0


def test_lfm2_trains_in_executorchs_runtime(exporter, tmp_path):
    run = eg.export(write("lfm2", tmp_path), "run", max_length=16, max_batch=2, progress=False)
    batch = batch_of([9, 5])
    theirs = trained_by_executorch(run, tmp_path, batch)
    model = eg.load(run)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for wanted in theirs:
        loss, _ = step(model, lambda: model(**batch).loss)
        optimizer.step()
        assert loss == pytest.approx(wanted, rel=1e-4)
