"""One side of lengths.py or quantized.py.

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
        model = load(folder / ("run-int4" if name == "ours-int4" else "run"), memory_limit=limit or None)
        model.load_adapter(folder / "adapter")
        return model

    return start


def predicted_peak(model: Any, ids: torch.Tensor) -> int:
    session = model._session
    budget = session.runner("forward")._plan.budget
    return int(budget.schedule([ids] * 3, session.weights.memory_limit).peak)


def peft(folder: Path, dtype: str, name: str) -> Callable[[], torch.nn.Module]:
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForCausalLM

    def start() -> torch.nn.Module:
        checkpoint = PeftConfig.from_pretrained(str(folder / "adapter")).base_model_name_or_path
        base = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        if name == "checkpointing":
            base.gradient_checkpointing_enable()
        model: torch.nn.Module = PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).train()
        if name == "compiled":
            model.compile()
        return model

    return start


def qlora(folder: Path, library: str, dtype: str) -> Callable[[], torch.nn.Module]:
    """All linear layers but the head are NF4, as transformers has them."""
    from peft import PeftConfig, PeftModel
    from torchao.quantization import to_nf4
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def start() -> torch.nn.Module:
        checkpoint = PeftConfig.from_pretrained(str(folder / "adapter")).base_model_name_or_path
        if library == "bitsandbytes":
            config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
            base = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype, quantization_config=config)
        else:
            base = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        model: torch.nn.Module = PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).train()
        for name, layer in model.named_modules():
            if library == "torchao" and name.endswith("base_layer"):
                layer.weight = torch.nn.Parameter(to_nf4(layer.weight), requires_grad=False)
        return model

    return start


def main() -> None:
    name, path, dtype, tokens, limit = sys.argv[1:]
    folder = Path(path)
    if name.startswith("ours"):
        build = ours(folder, name, int(limit))
    elif name.startswith(("bitsandbytes", "torchao")):
        build = qlora(folder, *name.split("-"))
    else:
        build = peft(folder, dtype, name)
    torch.manual_seed(0)
    ids = torch.randint(3, 16_000, (1, int(tokens)))

    def start() -> Tasks:
        model = build()

        def loss() -> Any:
            return model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, use_cache=False).loss

        def step() -> None:
            model.zero_grad()
            loss().backward()

        def save_gradients() -> None:
            gradients = {key: each.grad.contiguous() for key, each in model.named_parameters() if each.grad is not None}
            save_file(gradients, folder / f"{name}.safetensors")
            if name.startswith("ours"):
                (folder / f"{name}.predicted").write_text(f"{predicted_peak(model, ids) / 2**20:,.0f}")

        return {"step": step, "call": torch.no_grad()(loss), "save": save_gradients}

    serve(start)


if __name__ == "__main__":
    main()
