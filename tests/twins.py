"""A model of `from_pretrained` beside the plain PEFT model that it stands for."""

import copy
import functools

import peft
import torch
import transformers as hf
from checkpoints import WORDS

import executorch_go as eg

KINDS = {"SEQ_CLS": hf.AutoModelForSequenceClassification}
LLAMA = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=2e-5)


def write_llama(folder, dtype=torch.float32, **fields):
    hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA | fields)).to(dtype).save_pretrained(folder)
    return folder


def lora(**fields):
    """Its B matrices start random, or half the gradients would be zero."""
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | fields)


def plain(base, config, **options):
    kind = KINDS.get(config.task_type, hf.AutoModelForCausalLM)
    return peft.get_peft_model(
        kind.from_pretrained(base, attn_implementation="eager", **options), copy.deepcopy(config)
    )


def pair(base, config=None, *, memory_limit=None, **options):
    """From one seed, as a user who changes one line would get them."""
    config = config or lora()
    torch.manual_seed(1)
    ours = eg.from_pretrained(base, config, memory_limit=memory_limit, **options)
    torch.manual_seed(1)
    return ours, plain(base, config, **options)


def trained(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def outcome(model, compute):
    """What a function of the model gives, and the gradients of its sum."""
    model.zero_grad()
    torch.manual_seed(2)
    result = compute(model)
    result.sum().backward()
    return {"result": result.detach(), **{name: each.grad for name, each in trained(model).items()}}


def assert_alike(models, compute, **tolerances):
    assert_close(*(outcome(model, compute) for model in models), **tolerances)
