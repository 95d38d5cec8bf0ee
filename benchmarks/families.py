"""Times a step of some current models, at their real widths with a few layers, here and in PEFT.

The weights are random, and stored in the dtype of the run. PEFT has transformers' defaults for attention and experts.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable

import peft
import torch
import transformers as hf
import turns
from tabulate import tabulate

import executorch_go
from executorch_go._hf.models.configs import language_model_kind

ROUNDS = 3
MODELS: dict[str, Callable[[], hf.PreTrainedConfig]] = {
    "Qwen3.5-0.8B, 4 layers": lambda: hf.Qwen3_5TextConfig(
        vocab_size=248320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "OLMoE-1B-7B, 2 layers": lambda: hf.OlmoeConfig(intermediate_size=1024, num_hidden_layers=2),
    "Qwen3-30B-A3B, 2 layers": lambda: hf.Qwen3MoeConfig(num_hidden_layers=2, head_dim=128, norm_topk_prob=True),
    "Granite 3.1 1B-A400M, 4 layers": lambda: hf.GraniteMoeConfig(
        vocab_size=49155,
        hidden_size=1024,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
        tie_word_embeddings=True,
    ),
    "Ministral 3 3B, 2 layers": lambda: hf.Mistral3Config(
        text_config=hf.Ministral3Config(hidden_size=3072, intermediate_size=9216, num_hidden_layers=2),
        vision_config=hf.PixtralVisionConfig(num_hidden_layers=1),
    ),
    "Gemma 3n E2B, 5 layers": lambda: hf.Gemma3nTextConfig(
        intermediate_size=8192,
        num_hidden_layers=5,
        num_kv_shared_layers=0,
        activation_sparsity_pattern=[0.95, 0.95, 0.0, 0.0, 0.0],
    ),
    "Granite 4.0 H 350M, 3 layers": lambda: hf.GraniteMoeHybridConfig(
        vocab_size=100352,
        hidden_size=768,
        shared_intermediate_size=2048,
        num_hidden_layers=3,
        layer_types=["mamba", "mamba", "attention"],
        num_attention_heads=12,
        num_key_value_heads=4,
        num_local_experts=0,
        mamba_n_heads=48,
        mamba_d_state=128,
        tie_word_embeddings=True,
    ),
    "LFM2-1.2B, 3 layers": lambda: hf.Lfm2Config(
        hidden_size=2048, num_hidden_layers=3, layer_types=["conv", "conv", "full_attention"]
    ),
}


def start(route: str, folder: str, tokens: str) -> turns.Tasks:
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    if route == "PEFT":
        model = peft.get_peft_model(
            language_model_kind(hf.AutoConfig.from_pretrained(folder)).from_pretrained(folder), lora
        )
    else:
        model = executorch_go.from_pretrained(folder, lora)
    ids = torch.randint(3, 30000, (1, int(tokens)))
    model.train()
    return {"step": lambda: model(input_ids=ids, labels=ids, use_cache=False).loss.backward()}


def compare(name: str, dtype: str, tokens: int) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        config = MODELS[name]()
        language_model_kind(config).from_config(config, dtype=dtype).save_pretrained(folder)
        both = [turns.Contestant("families.py", "--serve", route, folder, tokens) for route in ("ours", "PEFT")]
        for _ in range(ROUNDS):
            for contestant in both:
                contestant.steps.append(contestant.ask("step", watch=True))
        for contestant in both:
            contestant.close()
    return [name, *(each.step() for each in both), *(each.added_mib() for each in both)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[""], help="parts of their names")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--dtype", default="float32", help="without bfloat16 arithmetic, PEFT takes minutes in that")
    args = parser.parse_args()
    names = [name for name in MODELS if any(part.lower() in name.lower() for part in args.models)]
    rows = [compare(name, args.dtype, args.tokens) for name in names]
    headers = ["Model", "Step, s", "PEFT's", "Private memory, MiB", "PEFT's"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".2f", ".2f", ".0f", ".0f")))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        turns.serve(lambda: start(*sys.argv[2:]))
    else:
        main()
