"""Times `executorch-go export` against ExecuTorch's stock route to the same graph, each in a process of its own."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

MAX_LENGTH = 2048
MAX_BATCH = 4


def export_the_stock_way(name: str, folder: Path) -> None:
    import torch
    from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
    from peft import LoraConfig, get_peft_model
    from torch.export.experimental import _export_forward_backward
    from transformers import AutoModelForCausalLM

    from executorch_go._hf.export.loss import NextTokenLoss

    base = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    inputs = {name: torch.ones(2, 3, dtype=torch.long) for name in ("input_ids", "attention_mask", "labels")}
    sizes = {0: torch.export.Dim("batch", max=MAX_BATCH), 1: torch.export.Dim("length", max=MAX_LENGTH)}
    module = NextTokenLoss(model, frozen={}).eval()
    forward = torch.export.export(module, (), inputs, dynamic_shapes=dict.fromkeys(inputs, sizes))
    edge = to_edge(_export_forward_backward(forward), compile_config=EdgeCompileConfig(_check_ir_validity=False))
    program = edge.to_executorch(ExecutorchBackendConfig(external_constants=True))
    folder.mkdir()
    program.save(str(folder / "train.pte"))
    program.write_tensor_data_to_file(str(folder))


def measure(command: list[str], folder: Path) -> tuple[float, float, float]:
    """Seconds, peak resident MiB, and MB written."""
    start = time.perf_counter()
    environment = os.environ | {"EXECUTORCH_GO_CACHE": str(folder.parent / "cache")}
    process = subprocess.Popen([sys.executable, *command, str(folder)], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    written = sum(path.stat().st_size for path in folder.iterdir())
    return time.perf_counter() - start, usage.ru_maxrss / 1024, written / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--stock", type=Path, metavar="FOLDER", help="only run the stock route")
    args = parser.parse_args()
    if args.stock:
        export_the_stock_way(args.model, args.stock)
        return

    ours = ["-m", "executorch_go", "export", "-q", f"--max-length={MAX_LENGTH}", f"--max-batch={MAX_BATCH}", args.model]
    routes = {"ours": ours, "ours, again": ours, "stock": [__file__, args.model, "--stock"]}
    with tempfile.TemporaryDirectory() as scratch:
        rows = [(name, *measure(command, Path(scratch, name))) for name, command in routes.items()]
    print(tabulate(rows, ["Route", "Time, s", "Peak resident, MiB", "Folder, MB"], "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
