"""Export tiny decoders with the tools that people use, for tests/data/llms.

usage: make_llm_exports.py OUT export_llm|optimum

optimum-executorch needs an environment of its own, since it pins transformers.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

PARAMS = {"dim": 64, "hidden_dim": 64, "n_heads": 2, "n_kv_heads": 1, "n_layers": 1, "vocab_size": 40}
CACHED = [
    "model.use_kv_cache=True",
    "model.use_sdpa_with_kv_cache=True",
    "export.max_seq_length=8",
    "export.max_context_length=12",
]
EXPORT_LLM = {
    "export_llm": [],
    "export_llm_quantized_cache": ["model.quantize_kv_cache=True"],
    "export_llm_ring": ["model.local_global_attention=[4]", "export.max_seq_length=4"],
    "export_llm_xnnpack": [
        "backend.xnnpack.enabled=True",
        "backend.xnnpack.extended_ops=True",
        "quantization.qmode=8da4w",
        "quantization.group_size=32",
        "quantization.embedding_quantize='4,32'",
    ],
}


def with_export_llm(out: Path, scratch: Path) -> None:
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs

    (scratch / "params.json").write_text(json.dumps(PARAMS))
    weights = construct_transformer(ModelArgs(**PARAMS)).state_dict()
    torch.save(
        {name: weight + 0.1 * torch.randn_like(weight) for name, weight in weights.items()}, scratch / "weights.pth"
    )
    for name, options in EXPORT_LLM.items():
        files = ["base.params=params.json", "base.checkpoint=weights.pth", f"export.output_name={name}.pte"]
        command = [sys.executable, "-m", "executorch.extension.llm.export.export_llm", *files, *CACHED, *options]
        subprocess.run(command, cwd=scratch, check=True)
        shutil.copy(scratch / f"{name}.pte", out)


def with_optimum(out: Path, scratch: Path) -> None:
    import transformers
    from optimum.exporters.executorch import main_export

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=40, initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(scratch / "model")
    for recipe in ("portable", "xnnpack"):
        options = {"use_custom_sdpa": True, "use_custom_kv_cache": True, "max_seq_len": 12}
        main_export(str(scratch / "model"), "text-generation", recipe, scratch, **options)
        shutil.copy(scratch / "model.pte", out / f"optimum_{recipe}.pte")


def main(out: str, tool: str) -> None:
    Path(out).mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        {"export_llm": with_export_llm, "optimum": with_optimum}[tool](Path(out), Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
