"""Exports a Hugging Face causal language model with PEFT LoRA as a joint graph of dynamic length.

It writes train.pte, whose forward(tokens, labels) gives the loss, with base.ptd and adapter.ptd.
Labels of -100 are ignored. The exporter holds several copies of the weights, which are 15 GB for the default.
"""

import argparse
from pathlib import Path

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from peft import LoraConfig, get_peft_model
from torch.export.experimental import _export_forward_backward
from transformers import AutoModelForCausalLM


class NextTokenLoss(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.model(input_ids=tokens, use_cache=False).logits
        # Shifting the labels, and not the logits, keeps every shape a function of one length.
        following = torch.nn.functional.pad(labels, (0, 1), value=-100)[:, 1:]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), following.flatten())


def export(
    model_name: str,
    out: Path,
    *,
    rank: int = 8,
    lora_alpha: int = 16,
    batch_size: int = 1,
    max_length: int = 512,
    dtype: str = "float32",
) -> None:
    base = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype, attn_implementation="eager")
    lora = LoraConfig(r=rank, lora_alpha=lora_alpha, target_modules="all-linear")
    model = NextTokenLoss(get_peft_model(base, lora)).eval()

    tokens = torch.ones(batch_size, max_length, dtype=torch.long)
    shapes = {1: torch.export.Dim("length", min=2, max=max_length)}
    forward = torch.export.export(model, (tokens, tokens.clone()), dynamic_shapes=(shapes, shapes))
    # Backward graphs hold a few operators outside the core ATen set, which the validity check refuses.
    edge = to_edge(_export_forward_backward(forward), compile_config=EdgeCompileConfig(_check_ir_validity=False))
    program = edge.to_executorch(
        ExecutorchBackendConfig(external_constants=lambda node: "adapter" if "lora_" in node.name else "base")
    )
    out.mkdir(parents=True, exist_ok=True)
    with open(out / "train.pte", "wb") as file:
        program.write_to_file(file)
    program.write_tensor_data_to_file(str(out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument(
        "--model", dest="model_name", default="microsoft/Phi-3-mini-4k-instruct", help="a name or folder"
    )
    parser.add_argument("--rank", type=int, default=8, help="of the adapter")
    parser.add_argument("--lora-alpha", type=int, default=16, help="save_peft needs it again")
    parser.add_argument("--batch-size", type=int, default=1, help="fixed in the program")
    parser.add_argument("--max-length", type=int, default=512, help="in tokens")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the base")
    export(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
