"""Tiny Hugging Face checkpoints, their exports, and PEFT models to compare those with."""

import peft
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import executorch_go as eg

WORDS = 96
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 24,
    **TOKENS,
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [4.0] * 4}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(tie_word_embeddings=True, **SIZES),
    # A file under 64 KiB would be copied, not mapped.
    "qwen": lambda: hf.Qwen2Config(**(SIZES | {"vocab_size": 2048})),
    "gemma": lambda: hf.Gemma2Config(head_dim=8, sliding_window=4, attn_logit_softcapping=2.0, **SIZES),
    "gpt2": lambda: hf.GPT2Config(n_embd=16, n_head=2, n_layer=1, n_positions=24, **TOKENS),
    "phi3": lambda: hf.Phi3Config(
        sliding_window=5, original_max_position_embeddings=16, rope_parameters=dict(LONG_ROPE), **SIZES
    ),
}
# Each export takes seconds, so an architecture also stands for some options.
STORED_AS = {"qwen": torch.bfloat16}
OPTIONS = {
    "llama": {},
    "qwen": {"dtype": "float32"},
    "gemma": {"target_modules": ["q_proj", "v_proj", "down_proj"], "rank": 4, "alpha": 6},
    "gpt2": {"dropout": 0.25},
    "phi3": {},
}
BOUNDS = {"max_length": 16, "max_batch": 4, "progress": False}


def write(name, folder, *, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]())
        # Zero biases and equal norms would hide a weight that is taken for another.
        for parameter in model.parameters():
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    model.to(STORED_AS.get(name, torch.float32))
    model.save_pretrained(folder, max_shard_size="5KB" if name == "phi3" else "1GB")
    if name == "gpt2":
        as_gpt2_was_published(folder / "model.safetensors")
    return folder


def as_gpt2_was_published(path):
    """With no prefix, with masks that are no longer read, and with nothing aligned."""
    weights = {key.removeprefix("transformer."): value.clone() for key, value in load_file(path).items()}
    save_file(weights | {"h.0.attn.bias": torch.ones(1, 1, 256, 256).tril()}, path, {"format": "pt"})
    misalign(path)


def misalign(path):
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes((size + 3).to_bytes(8, "little") + data[8 : 8 + size] + b"   " + data[8 + size :])


def export(name, folder, **options):
    """Makes folder/base and folder/run, and returns the second."""
    base = write(name, folder / "base")
    return eg.export(base, folder / "run", **(BOUNDS | OPTIONS[name] | options))


def randomize(model, std=0.2):
    """With the first values, half the gradients are zero."""
    for parameter in model.parameters():
        parameter.detach().normal_(std=std)
    return model


def peft_twin(model, folder, dtype=torch.float32):
    """What PEFT makes of the saved adapter, with the base's own dropout off."""
    model.save_peft(folder)
    twin = peft.AutoPeftModelForCausalLM.from_pretrained(
        folder, is_trainable=True, dtype=dtype, attn_implementation="eager"
    )
    return twin.eval()


def batch(lengths, side="right"):
    ids = torch.randint(3, WORDS, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def step(model, inputs):
    """The loss, and then the gradients in the order of their names."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return [loss.detach(), *(gradient.clone() for _, gradient in sorted(gradients(model).items()))]


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
