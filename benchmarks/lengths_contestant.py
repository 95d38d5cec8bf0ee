"""One side of lengths.py.

It takes its name, the case's folder, the dtype, the number of tokens and a memory limit.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from turns import Tasks, serve


def ours(folder: Path, name: str, limit: int) -> Callable[[], torch.nn.Module]:
    from executorch_go import load

    def start() -> torch.nn.Module:
        run = folder / ("run-int4" if "int4" in name else "run")
        model = load(run, memory_limit=limit or None, precision="int8" if name.endswith("int8") else None)
        model.load_adapter(folder / "adapter", other_base="int4" in name)
        return model

    return start


def predicted_peak(model: Any, ids: torch.Tensor) -> int:
    session = model._session
    budget = session.runner("forward")._plan.budget
    return int(budget.schedule([ids] * 3, session.weights.ledger.limit, 0, is_frugal=False).peak)


def peft(folder: Path, dtype: str, name: str) -> Callable[[], torch.nn.Module]:
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig
    from trl.trainer.utils import add_fused_lm_head

    def start() -> torch.nn.Module:
        checkpoint = PeftConfig.from_pretrained(str(folder / "adapter")).base_model_name_or_path
        options = {}
        if name == "bitsandbytes":
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        base = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype, **options)
        if name in ("checkpointing", "trl"):
            base.gradient_checkpointing_enable()
        if name == "trl":
            add_fused_lm_head(base, outputs=("log_probs", "entropy", "is_top1"))
        widens_adapter = name not in ("adapters16", "compiled")
        model: torch.nn.Module = PeftModel.from_pretrained(
            base, folder / "adapter", is_trainable=True, autocast_adapter_dtype=widens_adapter
        ).train()
        if name == "compiled":
            model.compile()
        return model

    return start


def main() -> None:
    name, path, dtype, tokens, limit = sys.argv[1:]
    folder = Path(path)
    build = ours(folder, name, int(limit)) if name.startswith("ours") else peft(folder, dtype, name)
    torch.manual_seed(0)
    ids = torch.randint(3, 16_000, (1, int(tokens)))

    def start() -> Tasks:
        model = build()

        def loss() -> Any:
            options = {"fused_lm_head": True} if name == "trl" else {"use_cache": False}
            with torch.autocast("cpu", enabled=name in ("autocast", "trl", "bitsandbytes") and dtype == "bfloat16"):
                return model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, **options).loss

        def step() -> None:
            model.zero_grad()
            loss().backward()

        def save_gradients() -> None:
            gradients = {
                key: each.grad.float().contiguous() for key, each in model.named_parameters() if each.grad is not None
            }
            save_file(gradients, folder / f"{name}.safetensors")
            if name.startswith("ours"):
                (folder / f"{name}.predicted").write_text(f"{predicted_peak(model, ids) / 2**20:,.0f}")

        return {"step": step, "save": save_gradients}

    serve(start)


if __name__ == "__main__":
    main()
