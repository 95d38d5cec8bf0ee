"""Exports with the default options, planned as a user's are: our kernels do the work, and give what PEFT does."""

import functools
import re

import pytest
import torch
import transformers as hf
from checkpoints import batch, peft_twin, randomize, step
from decoders import error_of, needs_kernels
from published import ARCHITECTURES, BFLOAT16, GROUPED, WORDS
from support import ROOT, declined_in, rows_in_tiles, steps_in

import executorch_go as eg
from executorch_go import _inspect
from executorch_go._engine.memory import allocator, onednn

# Of the loss and each gradient, against PEFT in float32. In 16 bits, the input of a ReLU may change its sign.
RELATIVE_ERROR = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.06}


def exported(config, folder, **options):
    needs_kernels()
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    return eg.export(folder / "base", folder / "run", progress=False, **options)


def test_each_documented_architecture_is_here():
    (listed,) = re.findall(
        r"^The tests check .* for these: (.*)\.$", (ROOT / "docs/reference/models.md").read_text(), re.MULTILINE
    )
    assert set(listed.split(", ")) == set(ARCHITECTURES)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sampled(3)
def test_an_architecture_gets_fused_attention_and_the_fused_loss(name, tmp_path, monkeypatch):
    config = ARCHITECTURES[name]()
    dtype, run = config.dtype or torch.float32, exported(config, tmp_path)
    assert getattr(torch, eg.inspect(run)["export"]["dtype"]) is dtype
    model, inputs = randomize(eg.load(run), std=0.05), batch([70, 33])
    attention_layers = config.num_hidden_layers - (name == "LFM2")
    assert steps_in(lambda: step(model, inputs))["attention"] == 2 * attention_layers
    assert not declined_in(lambda: step(model, inputs))

    # The head, the loss and their gradient are the only loop, over the rows that have a label. No logits leave it.
    tiles = rows_in_tiles(monkeypatch)
    results = step(model, inputs)
    assert tiles == [(inputs["labels"][:, 1:] != -100).sum()]
    plan = _inspect.plan_text(run, None)
    assert not re.findall(rf"\[s[s\d, ]+, {WORDS}\]", plan)
    # Nor is the mask made whole.
    assert not re.findall(r"\bs1, s1\] = (?!view)", plan)

    assert error_of(results, step(peft_twin(model, tmp_path / "adapter"), inputs)) < RELATIVE_ERROR[dtype]


# From this size, a weight no longer fits in a cache, and our kernels multiply by it.
WIDTH = 1024
# The checkpoint's dtype, and the export's.
DTYPES = {
    "float32": (torch.float32, torch.float32),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "widened": (torch.bfloat16, torch.float32),
}


def products_by_aten(work):
    """How many of them have a matrix of the base for a factor."""
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    return sum(e.name in ("aten::mm", "aten::addmm") and [WIDTH, WIDTH] in e.input_shapes for e in profile.events())


@pytest.mark.filterwarnings("ignore:.*base is quantized")
@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("kind", DTYPES)
@pytest.mark.sampled(3)
def test_a_wide_model_gets_our_products(kind, bits, tmp_path):
    stored, computed = DTYPES[kind]
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], WIDTH)
    config = hf.LlamaConfig(num_hidden_layers=1, num_attention_heads=16, dtype=stored, **sizes)
    run = exported(config, tmp_path, dtype=computed)
    base = eg.quantize(run, bits=bits, progress=False).path if bits else tmp_path / "base"
    model = randomize(eg.load(run), std=0.02)
    twin = peft_twin(model, tmp_path / "adapter")
    for key, weight in eg.load_ptd(base).items():
        twin.get_base_model().get_submodule(key.removesuffix(".weight")).weight.data.copy_(weight)

    for has_few_rows, inputs in [(True, batch([5, 3])), (False, batch([70, 33]))]:
        work = functools.partial(step, model, inputs)
        assert error_of(work(), step(twin, inputs)) < RELATIVE_ERROR[computed]
        assert not declined_in(work)
        if bits:
            # Eight matrices forward, and back through all but those that read the embeddings.
            assert steps_in(work)["product"] == 13
        # In the other cases, some processors leave the product to ATen.
        elif has_few_rows or kind == "widened":
            assert products_by_aten(work) == 0


def test_generous_bounds_give_the_same_steps(tmp_path):
    config, inputs = hf.LlamaConfig(**GROUPED | {"max_position_embeddings": 131_072}, **BFLOAT16), batch([70, 33])
    generous = eg.load(exported(config, tmp_path / "generous"))
    modest = eg.load(exported(config, tmp_path / "modest", max_length=2048, max_batch=8))
    assert eg.inspect(tmp_path / "generous/run")["methods"][0]["inputs"][0]["sizes"] == [256, 131_072]
    assert steps_in(lambda: step(generous, inputs)) == steps_in(lambda: step(modest, inputs))
    for lengths in ([2] * 256, [3000]):
        inputs = batch(lengths)
        assert (
            error_of(
                step(randomize(generous, std=0.05), inputs), step(peft_twin(generous, tmp_path / "adapter"), inputs)
            )
            < 0.06
        )


@pytest.mark.parametrize("limit", [None, "2GiB"])
def test_generous_bounds_do_not_make_small_calls_save_memory(limit, tmp_path, monkeypatch):
    config = hf.LlamaConfig(**GROUPED | {"max_position_embeddings": 131_072})
    model = eg.load(exported(config, tmp_path), memory_limit=limit)
    step(model, batch([9]))
    spare = []
    monkeypatch.setattr(allocator, "give_back_all", pytest.fail)
    monkeypatch.setattr(onednn, "keep_within", spare.append)
    for length in (20, 5, 30):
        step(model, batch([length]))
    assert min(spare) > 2**29


@pytest.mark.slow
def test_a_bias_that_is_cut_from_the_end_of_a_table_is_fused(tmp_path):
    run = exported(hf.MptConfig(d_model=32, n_heads=4, n_layers=1, vocab_size=WORDS), tmp_path)
    model, inputs = randomize(eg.load(run), std=0.05), batch([70, 33])
    assert not re.findall(r"\bs1, s\d+\] = (?!view|kernel mask_edges)", _inspect.plan_text(run, None))
    assert error_of(step(model, inputs), step(peft_twin(model, tmp_path / "adapter"), inputs)) < 1e-4
