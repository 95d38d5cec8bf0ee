"""What planning knows, how often it runs, and how a plan is shown."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from make_programs import Fn, R, infer, train, write
from msgspec.structs import replace
from support import files, inputs, single_operator
from torch import nn
from torch.export import Dim
from torch.func import functional_call

import executorch_go as eg
from executorch_go._cli import main
from executorch_go._engine.operators import lookup
from executorch_go._engine.steps import loop
from executorch_go._native import go

PHI3 = "phi3_lora_split"


def shown(capsys, path, *options):
    assert main(["inspect", "--plan", str(path), *options]) == 0
    return capsys.readouterr().out


def test_the_table_of_common_operators_agrees_with_their_schemas():
    checked = 0
    for name, described in go.tables().common_operators.items():
        if described.needs_kernel:
            kernel = lookup.find(name)
            assert described.writes == kernel.writes, name
            # Such a kernel would be handed memory, where the table promises a new tensor.
            assert not kernel.outs, name
            checked += 1
    assert checked > 200


def test_load_makes_each_plan_once_and_nothing_makes_another(monkeypatch, tmp_path):
    described = []

    def load_model(*arguments, original=go.load_model):
        described.append(original(*arguments))
        return described[-1]

    monkeypatch.setattr(go, "load_model", load_model)
    monkeypatch.setattr(go, "plan", lambda *_: pytest.fail("a plan was made after the load"))
    model, given = eg.load(*files(PHI3)), inputs(PHI3)
    model(*given).backward()
    functional_call(model, {name: value * 2 for name, value in model.named_parameters()}, tuple(given)).backward()
    model.save(tmp_path / "adapter.ptd")
    model.load_adapter(tmp_path / "adapter.ptd")
    with torch.no_grad():
        copy.deepcopy(model)(*given)
    assert [[plan.variant.user_outputs_only for plan in each.plans] for each in described] == [[False, True]]


def test_verify_checks_the_plan_that_runs(monkeypatch, tmp_path):
    requests = []

    def plan(program, data, request, original=go.plan):
        requests.append(replace(request, runner=replace(request.runner, planners=0)))
        return original(program, data, request)

    monkeypatch.setattr(go, "plan", plan)
    path, x = tmp_path / "model.pte", torch.ones(2)
    path.write_bytes(single_operator("caching::fill.out", [x], [x]))
    with torch.library._scoped_library("caching", "DEF") as library:
        library.define("fill(Tensor(a!) cache) -> Tensor")
        library.impl("fill", lambda cache: cache.add_(1) * 2, "CPU")
        assert main(["verify", str(path)]) == 0
        eg._load_for_executorch(path)(x)
    verified, run = requests
    assert verified == run and run.runner.writes == {"caching::fill.out": (0,)}


def test_inspect_shows_shapes_and_weight_names_without_data(capsys, monkeypatch):
    monkeypatch.setenv("EXECUTORCH_GO_KERNELS", "0")
    text = shown(capsys, files("train_external_mutable")[0])
    assert text.startswith("method forward\n")
    assert re.search(r'float32\[8, 4\] = parameter "net.0.weight"', text)
    assert re.search(
        r'float32\[5, 8\] = aten::addmm.out\(\$\d+ "net.0.bias", \$\d+, \$\d+ "net.0.weight", 1, 1\)', text
    )
    assert re.search(r'aten::mm.out\(\$\d+, \$\d+ "[\w.]+qkv_proj[\w.]+"\)', shown(capsys, files(PHI3)[0]))


def test_a_switch_selects_the_plain_plan(monkeypatch, capsys):
    assert "once, at load" in shown(capsys, files(PHI3)[0])
    monkeypatch.setenv("EXECUTORCH_GO_PASSES", "0")
    assert "once, at load" not in shown(capsys, files(PHI3)[0])


def test_inspect_shows_one_method_or_all(capsys):
    path = files("state_shared_by_methods")[0]
    names = re.findall(r"^method (.*)", shown(capsys, path), re.MULTILINE)
    assert len(names) > 1 and names == [method["name"] for method in eg.inspect(path)["methods"]]
    assert re.findall(r"^method (.*)", shown(capsys, path, "--method", names[1]), re.MULTILINE) == [names[1]]


@pytest.mark.parametrize(
    "path, options, message",
    [
        (files("delegated_xnnpack")[0], [], "has delegates"),
        (files(PHI3)[0], ["--method", "absent"], "forward"),
        (files(PHI3)[1][0], [], r"\.ptd"),
    ],
)
def test_inspect_says_why_there_is_no_plan(path, options, message, capsys):
    assert main(["inspect", "--plan", str(path), *options]) == 1
    assert re.search(message, capsys.readouterr().err)


def attention(s, tokens):
    x = s.embed(tokens)
    batch, length, _ = x.shape
    q, k, v = s.qkv(x).view(batch, length, 2, 12).transpose(1, 2).split(4, -1)
    q = torch.cat([-q[..., 2:], q[..., :2]], -1) * torch.arange(length)[:, None].cos()
    mask = torch.full((length, length), -1e9).triu(1)
    mixed = ((q @ k.transpose(2, 3) + mask).softmax(-1) @ v).transpose(1, 2).reshape(batch, length, 8)
    logits = (mixed / mixed.pow(2).mean(-1, keepdim=True).sqrt())[:, :-1]
    return F.cross_entropy(logits.reshape(-1, 8), tokens[:, 1:].reshape(-1))


def broadcasts(s, x, y):
    both = x[:, None] * y[None]
    return both.sum(0), both.amax(1, keepdim=True).expand(-1, y.shape[0], -1), torch.cat([x, y])[1:].t(), both[0]


def exported_attention():
    model = Fn(attention, embed=nn.Embedding(8, 8).requires_grad_(False), qkv=nn.Linear(8, 24))
    runs = [(torch.randint(8, shape),) for shape in [(3, 9), (2, 5)]]
    return train(model, *runs, dynamic=(({0: Dim("batch", min=2, max=3), 1: Dim("length", min=4, max=9)},),))


def exported_broadcasts():
    dynamic = [{0: Dim("m", min=2, max=6)}, {0: Dim("n", min=2, max=6)}]
    return infer(Fn(broadcasts), (R(6, 3), R(5, 3)), (R(2, 3), R(4, 3)), dynamic=dynamic)


@pytest.mark.parametrize("export", [exported_attention, exported_broadcasts])
def test_sizes_that_a_plan_calls_equal_are_equal(export, monkeypatch, capsys, tmp_path):
    made = export()
    write(made, tmp_path)
    declared = re.findall(r"\$(\d+): \w+\[([^\]]+)\]", shown(capsys, tmp_path / "model.pte"))
    shapes = {}

    class Watched(list):
        def __setitem__(self, slot, value):
            if isinstance(slot, slice):
                shapes.update(enumerate((each.shape for each in value), slot.start))
            elif isinstance(value, torch.Tensor):
                shapes[slot] = value.shape
            super().__setitem__(slot, value)

    def run(blocks, slots, where, original=loop.run):
        watched = Watched(slots)
        for slot, value in enumerate(slots):
            watched[slot] = value
        original(blocks, watched, where)
        slots[:] = watched

    monkeypatch.setattr(loop, "run", run)
    _, (_, smaller_call, *_) = made
    eg._load_for_executorch(tmp_path / "model.pte").forward(smaller_call["inputs"])
    lengths, repeats = {}, 0
    for slot, sizes in declared:
        for size, actual in zip(sizes.split(", "), shapes[int(slot)], strict=True):
            repeats += size in lengths
            assert actual == (int(size) if size.isdigit() else lengths.setdefault(size, actual)), f"${slot}"
    assert repeats > len(lengths)
