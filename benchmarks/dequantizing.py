"""Times a joint graph of 12 frozen layers of 2,048 x 2,048, as torchao quantizes them and as they are."""

import contextlib
import sys
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate
from turns import Contestant, Tasks, serve

from executorch_go import load, quantize

LAYERS, WIDTH, ROWS = 12, 2048, 16
LABELS = {"plain": "float32", "torchao": "int4, dequantized in the graph", "packed": "int4, packed by `quantize`"}


def export(folder: Path) -> None:
    from make_programs import Fn, train, write
    from torchao import quantization as ao
    from torchao.utils import unwrap_tensor_subclass

    for name in ("plain", "torchao"):
        net = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        if name == "torchao":
            ao.quantize_(net, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))  # type: ignore[attr-defined]
            unwrap_tensor_subclass(net)
        gain = torch.nn.Parameter(torch.ones(WIDTH))
        model = Fn(lambda s, x: s.net(x * s.gain).square().sum(), net=net.requires_grad_(False), gain=gain)
        # The exporter cannot make torchao's weights external.
        write(train(model, (torch.randn(ROWS, WIDTH),), external_constants=name == "plain"), folder / name)
    (folder / "packed").mkdir()
    (folder / "packed/model.pte").symlink_to(folder / "plain/model.pte")
    quantize(folder / "plain/model.pte", list(folder.glob("plain/*.ptd")), output=folder / "packed/base.ptd")


def contest(folder: Path) -> None:
    x = torch.randn(ROWS, WIDTH)

    def start() -> Tasks:
        model = load(folder / "model.pte", list(folder.glob("*.ptd")))
        return {"step": lambda: model(x).backward()}

    serve(start)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        export(Path(scratch))
        field = {name: Contestant("dequantizing.py", Path(scratch, name)) for name in LABELS}
        for contestant in field.values():
            stack.callback(contestant.close)
        for turn in range(7):
            for contestant in field.values():
                contestant.steps.append(contestant.ask("step", 3, watch=turn == 0))
        rows = [[LABELS[name], f"{1e3 * each.step():.0f}", f"{each.added_mib():.0f}"] for name, each in field.items()]
    print(tabulate(rows, ["Weights", "Step, ms", "Private memory, MiB"], "github"))


if __name__ == "__main__":
    contest(Path(sys.argv[1])) if sys.argv[1:] else main()
