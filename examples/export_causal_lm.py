"""Exports a Hugging Face causal language model with PEFT LoRA as three files that need no checkpoint.

It writes train.pte, whose forward(tokens, labels) gives the loss, with base.ptd and adapter.ptd.
Labels of -100 are ignored. `executorch-go export` suits most uses better: it masks padding, and copies no weights.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

import executorch_go
from executorch_go import _quiet
from executorch_go._hf import options, screen
from executorch_go._hf.export import graph
from executorch_go._hf.export.loss import NextTokenLoss
from executorch_go._hf.models import adapted, frozen
from executorch_go._hf.models.checkpoint import Checkpoint


class Unpadded(torch.nn.Module):
    def __init__(self, model: NextTokenLoss) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.model(tokens, None, labels)["loss"]
        return loss


def mappable(model_name: str, scratch: Path) -> Checkpoint:
    """transformers rewrites pickled weights as safetensors."""
    checkpoint = Checkpoint.find(model_name)
    try:
        checkpoint.open_weights()
    except executorch_go.Error:
        transformers.AutoModelForCausalLM.from_pretrained(model_name).save_pretrained(scratch / "checkpoint")
        return Checkpoint.find(scratch / "checkpoint")
    return checkpoint


def convert_base(model: adapted.Adapted, scratch: Path) -> None:
    """Converts into files, so that the weights need not fit in memory."""
    for number, (weight, wanted) in enumerate(model.frozen.items()):
        if weight.dtype != wanted.dtype:
            file = torch.from_file(str(scratch / str(number)), shared=True, size=weight.numel(), dtype=wanted.dtype)
            weight.data = file.view(weight.shape).copy_(weight)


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
    chosen = options.Options(
        rank=rank,
        alpha=lora_alpha,
        target_modules=options.ALL_LINEAR,
        dropout=0.0,
        dtype=dtype,
        max_length=max_length,
        max_batch=batch_size,
        seed=int(torch.randint(2**31, ())),
    )
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, ignore_cleanup_errors=True) as scratch:
        model = adapted.adapt(mappable(model_name, Path(scratch)), options.checked(chosen))
        convert_base(model, Path(scratch))
        module = Unpadded(NextTokenLoss(model.model, model.frozen))
        weights = dict(frozen.named_tensors(module))
        with screen.stages(screen.EXPORT_STAGES, shown=True) as begin, _quiet.without_logs():
            program = graph.joint_program(
                module,
                inputs=["tokens", "labels"],
                keys={name: name for name in weights},
                rows=range(batch_size, batch_size + 1),
                max_length=max_length,
                begin=begin,
            )
        (out / "train.pte").write_bytes(program)

        needed = [key["name"] for key in executorch_go.inspect(out / "train.pte")["methods"][0]["keys_needed"]]
        store = executorch_go.NamedDataStore()
        for name in needed:
            store.add(name, weights[name], tag="adapter" if weights[name].requires_grad else "base")
        store.save(out)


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
