"""What stays resident in a call: the weights that it releases, its tables and its masks."""

import os
import random
import re
import shutil
import sys
from pathlib import Path

import checkpoints
import decoders
import peft
import pytest
import torch
import transformers as hf
from make_programs import Fn, R, infer, train
from support import check_export, in_a_forked_child, linux_only, memory_bytes, rows_in_tiles, run_isolated, steps_in
from torch.utils._python_dispatch import TorchDispatchMode

import executorch_go as eg
from executorch_go import _inspect, _planning
from executorch_go._engine.kernels import edges
from executorch_go._native import go, messages

MIB = 2**20
LIMIT = "1GiB"
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 4}
# A table then goes by tiles of 1 MiB.
LARGE_BYTES = 2**12


def write(folder, config):
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint of 168 MiB, of which each table has 64, and its export."""
    made = tmp_path_factory.mktemp("paging")
    eg.export(write(made / "base", hf.LlamaConfig(vocab_size=32768, **SIZES)), made / "run", progress=False)
    yield made
    shutil.rmtree(made)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(_planning, "LARGE_BYTES", LARGE_BYTES)


def batch(words=1024):
    """Lookups of these words map little, however many pages the system maps at once."""
    ids = torch.randint(3, words, (2, 48), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def trained(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().normal_(std=0.02)
    return model


def planned(base, **options):
    return trained(eg.from_pretrained(base, peft.LoraConfig(target_modules=["q_proj"]), **options))


def resident_of(path):
    """The bytes of a file in all of this process's mappings."""
    sizes = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss:\s+(\d+)", Path("/proc/self/smaps").read_text())
    return 1024 * sum(map(int, sizes))


def check_released(load, base, monkeypatch, most=10 * MIB):
    """`load` takes a limit, and maps the file `base`."""
    model, evict, mapped, asked = load(LIMIT), go.evict, [], []
    # This one also maps torch's code.
    checkpoints.step(model, batch())
    monkeypatch.setattr(go, "evict", lambda *part: mapped.append(memory_bytes("RssFile")) or evict(*part))
    monkeypatch.setattr(go, "read_ahead", lambda _buffer, _offset, size: asked.append(size))
    results = checkpoints.step(model, batch())
    # Both passes read nearly all but the embedding.
    assert sum(asked) > 0.8 * base.stat().st_size
    assert resident_of(base) < 2 * MIB
    assert max(mapped) - memory_bytes("RssFile") < most

    mapped.clear()
    keeping = load(None)
    torch.testing.assert_close(checkpoints.step(keeping, batch()), results, rtol=0, atol=0)
    assert not mapped and resident_of(base) > base.stat().st_size / 2
    return results


@linux_only
def test_a_limit_releases_a_checkpoint_and_changes_no_bit(folder, tmp_path, monkeypatch):
    def load(limit):
        return trained(eg.load(folder / "run", memory_limit=limit))

    results = check_released(load, folder / "base/model.safetensors", monkeypatch)
    expected = checkpoints.step(checkpoints.peft_twin(load(None), tmp_path), batch())
    assert decoders.error_of(results, expected) < 1e-4


@linux_only
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the base differs")
@pytest.mark.parametrize("bits", [None, 4, 8])
def test_a_limit_releases_a_ptd(bits, folder, tmp_path, monkeypatch):
    base, run = tmp_path / "base.ptd", shutil.copytree(folder / "run", folder / f"run-{bits}")
    if bits:
        eg.quantize(run, output=base, bits=bits, progress=False)
    else:
        eg.save_ptd(eg.load_ptd(folder / "base"), base)
    eg.save_ptd(eg.load_ptd(base), tmp_path / "expanded.ptd")

    def load(limit, data=base):
        return trained(eg.load(run, data, memory_limit=limit))

    results = check_released(load, base, monkeypatch)
    monkeypatch.setenv(_planning.PASSES_SWITCH, "0")
    assert decoders.error_of(results, checkpoints.step(load(None, tmp_path / "expanded.ptd"), batch())) < 1e-4


@pytest.mark.slow
def test_a_table_goes_by_tiles_in_int8(folder, monkeypatch):
    rows = rows_in_tiles(monkeypatch)
    exact, rounded = (trained(eg.load(folder / "run", precision=each)) for each in (None, "int8"))
    assert 0 < decoders.error_of(checkpoints.step(rounded, batch()), checkpoints.step(exact, batch())) < 0.1
    # The head has 64 tiles.
    assert (32768 // 64) in rows


@linux_only
def test_a_limit_releases_the_weights_of_a_peft_model_but_no_write(folder, monkeypatch):
    base = folder / "base"
    check_released(lambda limit: planned(base, memory_limit=limit), base / "model.safetensors", monkeypatch)

    model = planned(base, memory_limit=LIMIT)
    before = checkpoints.step(model, batch())
    layer = model.get_base_model().model.layers[1]
    # Neither moves a tensor's version.
    layer.mlp.up_proj.weight.data[700, 3] = 50
    layer.mlp.down_proj.weight.share_memory_().data[5, 5] = 60
    after = checkpoints.step(model, batch())
    assert layer.mlp.up_proj.weight[700, 3] == 50 and decoders.error_of(after, before) > 1e-2

    eager = trained(peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), model.peft_config["default"]))
    eager.load_state_dict(model.state_dict())
    assert decoders.error_of(after, checkpoints.step(eager, batch())) < 1e-4


def touch_the_file_and_finish_in_a_child(base):
    _planning.LARGE_BYTES = LARGE_BYTES
    model = planned(base, memory_limit=LIMIT)
    os.utime(Path(base, "model.safetensors"))
    in_a_forked_child(model(**batch()).loss.backward)


@linux_only
@pytest.mark.slow
def test_releasing_needs_neither_an_untouched_file_nor_go(folder):
    # Once another test has made autograd start its threads, torch refuses a backward pass in any child.
    run_isolated("import test_paging; test_paging.touch_the_file_and_finish_in_a_child(sys.argv[1])", folder / "base")


@linux_only
@pytest.mark.slow
def test_experts_are_released_one_by_one(tmp_path, monkeypatch):
    sizes = SIZES | {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 2048}
    base = write(
        tmp_path, hf.OlmoeConfig(vocab_size=32768, eos_token_id=2, num_experts=16, num_experts_per_tok=2, **sizes)
    )
    check_released(
        lambda limit: planned(base, memory_limit=limit), base / "model.safetensors", monkeypatch, most=20 * MIB
    )


def test_by_default_weights_are_released_only_if_they_do_not_fit(folder, monkeypatch):
    def releases(free, limit=None):
        monkeypatch.setattr(go, "memory_room", lambda _: messages.Room(2**30, 2**31, free))
        model = eg.load(folder / "run", memory_limit=limit)
        return steps_in(lambda: model(**batch()))["release_weights"] > 0

    assert releases(free=160 * MIB)
    assert not releases(free=400 * MIB) and not releases(free=400 * MIB, limit=float("inf"))


@linux_only
def test_a_locked_base_stays_resident(folder, tmp_path):
    base = Path(shutil.copy(folder / "base/model.safetensors", tmp_path))
    model = eg.load(folder / "run", eg.MmapDataLoader(base, "lock_ignore_errors"), memory_limit=LIMIT)
    checkpoints.step(model, batch())
    assert resident_of(base) > 100 * MIB


def test_an_embedding_is_released_between_lookups(folder, monkeypatch):
    model, sizes = eg.load(folder / "run", memory_limit=LIMIT), []
    monkeypatch.setattr(go, "evict", lambda _buffer, _offset, size: sizes.append(size))
    model(**batch(words=32768))
    # After each 32 tokens, and after the step.
    assert sizes[:4] == [64 * MIB] * 4


def test_the_profile_gives_both_sizes(folder):
    model = eg.load(folder / "run")
    (line,) = steps_in(lambda: model(**batch()), "executorch_go: memory: ")
    private, resident = re.fullmatch(r"(\d+)MiB private as predicted, (\d+)MiB peak resident", line).groups()
    assert 16 < int(private) < int(resident) - 100


@linux_only
@pytest.mark.slow
def test_a_refusal_foresees_the_peak_resident_size_and_a_step_imports_nothing(folder):
    output = run_isolated(
        """
        import pathlib, re, torch, executorch_go as eg
        from support import memory_bytes

        imported, ids = set(sys.modules), torch.randint(3, 32768, (1, 512))
        try:
            eg.load(sys.argv[1], memory_limit=1)(input_ids=ids, labels=ids)
        except eg.Error as refusal:
            least, foreseen = re.search(r"at least (\\d+) .*resident size .* about (\\d+)", str(refusal)).groups()
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        eg.load(sys.argv[1], memory_limit=int(least))(input_ids=ids, labels=ids).loss.backward()
        print(memory_bytes("VmHWM") / 2**20 / int(foreseen))
        print(*{name.split(".")[0] for name in set(sys.modules) - imported})
        """,
        folder / "run",
        fresh=True,
    )
    share, *packages = output.split()
    assert 0.85 < float(share) < 1.1
    assert set(packages) - sys.stdlib_module_names <= {"executorch_go", "msgspec", "numpy"}


@pytest.mark.slow
def test_weights_are_released_inside_branches_and_loops():
    def choose(s, x):
        y = torch.cond(x.sum() > 0, lambda x: x @ s.first, lambda x: x @ s.second, (x,))
        return y.max(dim=1).values + (y @ s.first).sum()

    weights = {name: torch.nn.Parameter(R(1536, 1536) / 40, requires_grad=False) for name in ("first", "second")}
    program, recorded = infer(Fn(choose, **weights), (R(2, 1536).abs(),), (-R(2, 1536).abs(),))
    model = eg.load(program.buffer, memory_limit=LIMIT)
    for call in recorded:
        torch.testing.assert_close(model(*call["inputs"]), call["outputs"][0], rtol=1e-4, atol=1e-3)
    assert steps_in(lambda: model(*recorded[0]["inputs"]))["release_weights"] == 3


@pytest.mark.parametrize("rows", [3, 70])
def test_a_table_with_a_bias_goes_by_tiles(rows, monkeypatch, tmp_path):
    def loss(s, x):
        logits = torch.nn.functional.linear(x * s.gain, s.table, s.bias)
        return (logits.tanh() @ s.table + s.shift).square().mean()

    decoders.needs_kernels()
    decoders.planned_as(monkeypatch, "fused")
    frozen = {"table": R(2051, 64) / 8, "bias": R(2051), "shift": R(64)}
    weights = {name: torch.nn.Parameter(each, requires_grad=False) for name, each in frozen.items()}
    made = train(Fn(loss, gain=torch.nn.Parameter(R(64)), **weights), (R(rows, 64),))
    check_export(made)
    (tmp_path / "model.pte").write_bytes(made[0].buffer)
    assert _inspect.plan_text(tmp_path / "model.pte", "forward").count("through a table") == 4


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.seen.add(tuple(getattr(result, "shape", ())))
        return result


@pytest.mark.parametrize("plan", decoders.PLANS)
def test_no_tensor_has_an_element_for_each_pair_of_positions(plan, tmp_path):
    length = 157
    decoders.eager("usual", tmp_path)
    model = decoders.load("usual", tmp_path, plan)
    with Shapes() as shapes:
        steps = steps_in(lambda: model(*decoders.batch(random.Random(0), 2, length)))
    assert "declined::attention" not in steps
    assert any(shape.count(length) == 2 for shape in shapes.seen) == (plan == "plain")


@pytest.mark.parametrize(("side", "usual_edges"), [("left", 16), ("right", 16), ("left", 1)])
def test_a_mask_by_its_edges_gives_the_bits_of_a_whole_one(side, usual_edges, tmp_path, monkeypatch):
    # With too few, it comes as a bit for each key.
    monkeypatch.setattr(edges, "_USUAL_EDGES", usual_edges)
    decoders.needs_kernels()
    run, inputs, results = checkpoints.export("phi3", tmp_path), checkpoints.batch([16, 5, 11], side), []
    inputs["attention_mask"][0, 7] = 0
    # Its largest mask has 1,024 elements, and a tile 8 for each of these bytes.
    for large_bytes, count in [(127, 1), (128, 0)]:
        monkeypatch.setattr(_planning, "LARGE_BYTES", large_bytes)
        model = trained(eg.load(run))
        assert steps_in(lambda: results.append(checkpoints.step(model, inputs)))["mask_edges"] == count  # noqa: B023
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
def test_the_least_limit_of_a_deep_model_runs_segments_again_and_changes_no_bit(tmp_path):
    decoders.needs_kernels()
    layers = 16
    config = hf.LlamaConfig(**checkpoints.SIZES | {"num_hidden_layers": layers, "max_position_embeddings": 64})
    run = eg.export(write(tmp_path / "base", config), tmp_path / "run", dropout=0.1, progress=False)
    inputs, results = checkpoints.batch([64] * 40), []
    with pytest.raises(eg.Error) as refusal:
        eg.load(run, memory_limit=1)(**inputs)
    counts = []
    for limit in (None, int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])):
        model = trained(eg.load(run, memory_limit=limit)).train()
        counts.append(steps_in(lambda: results.append(checkpoints.step(model, inputs)))["attention"])  # noqa: B023
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert counts[0] == 2 * layers and 3 * layers < counts[1] <= 4 * layers
