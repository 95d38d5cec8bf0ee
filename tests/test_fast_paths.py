"""Exports with the default options, planned as a user's are: our kernels do the work, and give what PEFT does."""

import functools
import re

import pytest
import torch
import transformers as hf
from checkpoints import TOKENS, batch, peft_twin, randomize, step
from decoders import error_of, needs_kernels
from support import ROOT, declined_in, steps_in

import executorch_go as eg
from executorch_go import _inspect
from executorch_go._engine.steps.inner import InnerPlan

# With the default bounds, the logits of so many words are large enough to be tiled.
WORDS = 640
PLAIN = TOKENS | {"vocab_size": WORDS, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
GROUPED = PLAIN | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 2048}
TWO_LAYERS = {"num_hidden_layers": 2}
ALTERNATING = GROUPED | TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
BFLOAT16, FLOAT16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
# Each is in the dtype that it is usually published in.
ARCHITECTURES = {
    "Llama": lambda: hf.LlamaConfig(**GROUPED, **BFLOAT16),
    "Mistral": lambda: hf.MistralConfig(sliding_window=9, **GROUPED, **BFLOAT16),
    "Qwen2": lambda: hf.Qwen2Config(tie_word_embeddings=True, **GROUPED, **BFLOAT16),
    "Qwen3": lambda: hf.Qwen3Config(head_dim=8, **GROUPED, **BFLOAT16),
    "Gemma": lambda: hf.GemmaConfig(head_dim=8, **GROUPED, **BFLOAT16),
    "Gemma 2": lambda: hf.Gemma2Config(head_dim=8, **ALTERNATING, **BFLOAT16),
    "Gemma 3": lambda: hf.Gemma3TextConfig(head_dim=8, **ALTERNATING, **BFLOAT16),
    "Phi": lambda: hf.PhiConfig(**GROUPED, **FLOAT16),
    "phi-3": lambda: hf.Phi3Config(sliding_window=9, original_max_position_embeddings=2048, **GROUPED, **BFLOAT16),
    "GPT-2": lambda: hf.GPT2Config(**PLAIN),
    "GPT-Neo": lambda: hf.GPTNeoConfig(
        num_layers=2, attention_types=[[["global", "local"], 1]], window_size=9, **PLAIN | TWO_LAYERS
    ),
    "GPT-NeoX": lambda: hf.GPTNeoXConfig(intermediate_size=48, **PLAIN, **FLOAT16),
    "GPT-J": lambda: hf.GPTJConfig(rotary_dim=4, **PLAIN, **FLOAT16),
    "GPTBigCode": lambda: hf.GPTBigCodeConfig(**PLAIN),
    "OPT": lambda: hf.OPTConfig(ffn_dim=48, word_embed_proj_dim=32, **PLAIN, **FLOAT16),
    "BLOOM": lambda: hf.BloomConfig(**PLAIN, **FLOAT16),
    "Falcon": lambda: hf.FalconConfig(**PLAIN, **BFLOAT16),
    "OLMo 2": lambda: hf.Olmo2Config(**GROUPED),
    "Granite": lambda: hf.GraniteConfig(attention_multiplier=0.125, logits_scaling=8.0, **GROUPED, **BFLOAT16),
    "LFM2": lambda: hf.Lfm2Config(
        layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False, **GROUPED | TWO_LAYERS, **BFLOAT16
    ),
}
# Of the loss and each gradient, against PEFT in float32. In 16 bits, the input of a ReLU may change its sign.
RELATIVE_ERROR = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.06}


def exported(config, folder, **options):
    needs_kernels()
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    return eg.export(folder / "base", folder / "run", progress=False, **options)


def test_each_documented_architecture_is_here():
    rows = re.findall(r"^\| ([^|]+) \| The tests ", (ROOT / "docs/export.md").read_text(), re.MULTILINE)
    assert set(", ".join(rows).split(", ")) == set(ARCHITECTURES)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_gets_fused_attention_and_the_fused_loss(name, tmp_path, monkeypatch):
    config = ARCHITECTURES[name]()
    dtype, run = config.dtype or torch.float32, exported(config, tmp_path)
    assert getattr(torch, eg.inspect(run)["export"]["dtype"]) is dtype
    model, inputs = randomize(eg.load(run), std=0.05), batch([70, 33])
    attention_layers = config.num_hidden_layers - (name == "LFM2")
    assert steps_in(lambda: step(model, inputs))["attention"] == 2 * attention_layers
    assert not declined_in(lambda: step(model, inputs))

    # The head, the loss and their gradient are the only loop, over the rows that have a label. No logits leave it.
    tiles, run_tile = [], InnerPlan.run
    monkeypatch.setattr(InnerPlan, "run", lambda plan, given: tiles.append(given[0]) or run_tile(plan, given))
    results = step(model, inputs)
    assert tiles == [(inputs["labels"][:, 1:] != -100).sum()]
    assert not re.findall(rf"\[s[s\d, ]+, {WORDS}\]", _inspect.plan_text(run, None))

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
