"""Fused and tiled plans against the plain plan and eager PyTorch."""

import os
import random
import subprocess
import sys

import decoders
import pytest
import torch
from decoders import batch, error_of, load, needs_kernels, random_batch, step, summary
from make_decoders import STYLES
from make_programs import Fn, R, infer, train, write
from support import check_export, files, rows_in_tiles, run_isolated

import executorch_go as eg
from executorch_go import _planning
from executorch_go._engine.kernels import native
from executorch_go._native import go

SEEDS = int(os.environ.get("EXECUTORCH_GO_SEEDS", 4))
NEAR_MISSES = [name for name, style in STYLES.items() if style.weights != "softmax"]
NARROW = [name for name, style in STYLES.items() if style.base_dtype is not torch.float32]


@pytest.mark.parametrize("name", [name for name in STYLES if name not in NARROW])
def test_every_plan_gives_what_eager_does(name, tmp_path):
    eager = decoders.eager(name, tmp_path)
    models = {plan: load(name, tmp_path, plan) for plan in decoders.PLANS}
    models["usual sizes"] = load(name, tmp_path, large_bytes=_planning.LARGE_BYTES)
    for seed in range(SEEDS):
        inputs = random_batch(random.Random(f"{name} {seed}"), name)
        expected = step(eager, inputs)
        for plan, model in models.items():
            # A row that sees nothing has scores near the mask's -10,000, with few digits left.
            assert error_of(step(model, inputs), expected) < (1e-3 if STYLES[name].mask == "old" else 2e-5), (
                plan,
                seed,
            )
            torch.manual_seed(0)
            with torch.no_grad():
                torch.testing.assert_close(model(*inputs), expected[0], rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", NARROW)
def test_in_16_bits_the_error_is_no_larger_than_eagers(name, tmp_path):
    needs_kernels()
    ours = theirs = 0
    for seed in range(SEEDS):
        eager = decoders.eager(name, tmp_path, seed)
        ids, mask, labels = batch(random.Random(seed))
        # In float32, a row that sees nothing gives something else.
        mask[:, 0] = 1
        exact = step(decoders.widened(eager, torch.float32), (ids, mask, labels))
        ours += error_of(step(load(name, tmp_path), (ids, mask, labels)), exact)
        theirs += error_of(step(eager, (ids, mask, labels)), exact)
        assert error_of(step(load(name, tmp_path, "tiled"), (ids, mask, labels)), exact) < 0.05
    assert 0 < ours <= theirs


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_query_that_sees_nothing_gets_what_eager_gives_it(dtype, monkeypatch, tmp_path):
    def loss(s, mask, pull):
        scores = s.q @ s.k.mT / 4 + mask
        attended = scores.softmax(-1, dtype=torch.float32).to(dtype) @ s.v
        # Squared weights are no attention, so they are fused row by row.
        unusual = (s.q @ s.k.mT / 4 + mask).softmax(-1).square()
        return (attended * pull).float().sum() + (unusual * pull).float().sum(), attended.detach(), unusual.detach()

    # Whole numbers give scores that every dtype holds exactly. They are far enough apart for rounding to tell.
    weights = {name: torch.nn.Parameter(torch.randint(-2, 3, (2, 16, 16)).to(dtype)) for name in "qkv"}
    visible = torch.ones(16, 16).tril().bool() & (torch.arange(16) >= 6)
    hidden = [-1e4, torch.finfo(dtype).min]
    runs = [(torch.where(visible, 0, value).to(dtype), R(2, 16, 16).to(dtype)) for value in hidden]
    program, recorded = train(Fn(loss, **weights), *runs)
    path = tmp_path / "model.pte"
    path.write_bytes(program.buffer)
    for plan in decoders.PLANS:
        with monkeypatch.context() as patch:
            decoders.planned_as(patch, plan)
            if plan == "fused" and go.instruction_set():
                assert eg.inspect(path)["methods"][0]["plan"]["fused"]["attention"] == 2
            module = eg._load_for_executorch(path)
            for call in recorded[: len(runs)]:
                # The loss is left out, since its terms cancel.
                error = error_of(module(call["inputs"])[1:], call["outputs"][1:])
                assert error < max(4 * torch.finfo(dtype).eps, 1e-5), plan


def test_plain_go_runs_a_fused_plan_on_request(tmp_path):
    run_isolated(
        """
        import os, pathlib, random, decoders
        from executorch_go._native import go
        os.environ["EXECUTORCH_GO_ISA"] = "Portable"
        folder, name = pathlib.Path(sys.argv[1]), next(iter(decoders.STYLES))
        eager, inputs = decoders.eager(name, folder), decoders.batch(random.Random(0))
        assert go.instruction_set() == "portable" and decoders.summary(name)["fused"]["attention"]
        results = decoders.step(decoders.load(name, folder), inputs)
        assert decoders.error_of(results, decoders.step(eager, inputs)) < 1e-4
        """,
        tmp_path,
    )


def test_an_unknown_instruction_set_is_refused():
    command = [sys.executable, "-m", "executorch_go", "inspect", "--plan", files("phi3_lora_split")[0]]
    done = subprocess.run(command, env=os.environ | {"EXECUTORCH_GO_ISA": "sse2"}, capture_output=True, text=True)
    assert done.returncode == 1 and "EXECUTORCH_GO_ISA is 'sse2', which is none of 'portable', 'avx2'" in done.stderr


@pytest.mark.parametrize("name", STYLES)
def test_attention_is_fused_and_near_misses_are_tiled(name):
    needs_kernels()
    fused, both_passes = summary(name)["fused"], 2 * STYLES[name].layers
    assert fused.get("attention", 0) == (0 if name in NEAR_MISSES else both_passes)
    assert fused["rows"] > 0
    assert summary(name, "tiled")["fused"]["tiles"] > both_passes
    assert summary(name, "plain")["fused"] == {}


@pytest.mark.parametrize("plan", ["fused", "tiled"])
@pytest.mark.parametrize("name", STYLES)
def test_no_step_makes_all_scores_or_all_logits(name, plan, tmp_path):
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
            return result

    style = STYLES[name]
    decoders.eager(name, tmp_path)
    model, inputs = load(name, tmp_path, plan), batch(random.Random(0))
    rows, length = inputs[0].shape
    step(model, inputs)
    with Largest() as largest:
        step(model, inputs)
    # A mask has a number for each pair of positions, but not for each head.
    whole_mask = max(rows, style.heads * style.alibi) * length**2
    assert 0 < largest.elements <= whole_mask


@pytest.mark.parametrize("name", ["usual", "static", "filled", "window_and_caps"])
def test_the_head_skips_rows_whose_label_is_ignored(name, tmp_path, monkeypatch):
    needs_kernels()
    eager, model = decoders.eager(name, tmp_path), load(name, tmp_path)
    ids, mask, labels = batch(random.Random(0))
    labels[:, :-2] = -100
    rows = rows_in_tiles(monkeypatch)
    assert error_of(step(model, (ids, mask, labels)), step(eager, (ids, mask, labels))) < 1e-3
    assert rows == [int((labels != -100).sum())]


def test_tiled_sums_keep_or_mix_the_batch_as_they_should(tmp_path, monkeypatch):
    def f(s, x, target):
        def weights():
            return s.head(x).softmax(-1)

        kept = weights().sum(1), weights().sum((1, 2)), weights().sum(0), weights().sum(1, keepdim=True)
        return *kept, weights().sum((0, 1)), (weights() * target).sum()

    decoders.planned_as(monkeypatch, "fused")
    made = infer(Fn(f, head=torch.nn.Linear(4, 50)), (R(2, 30, 4), R(2, 30, 50)))
    check_export(made)
    write(made, tmp_path)
    assert eg.inspect(tmp_path / "model.pte")["methods"][0]["plan"]["fused"]["tiles"] >= 2


def test_a_batch_with_every_label_ignored_is_as_in_eager(tmp_path):
    eager, model = decoders.eager("usual", tmp_path), load("usual", tmp_path)
    ids, mask, labels = batch(random.Random(0))
    inputs = ids, mask, labels.fill_(-100)
    torch.testing.assert_close(step(model, inputs), step(eager, inputs), equal_nan=True)


def test_a_label_past_the_vocabulary_is_an_error(tmp_path):
    decoders.eager("usual", tmp_path)
    ids, mask, labels = batch(random.Random(0))
    labels[1, 5] = 200
    with pytest.raises(eg.Error, match=r"gather.*index 200 is out of bounds"):
        load("usual", tmp_path)(ids, mask, labels)


def test_inputs_that_only_broadcast_get_the_general_plan(tmp_path):
    eager, model = decoders.eager("usual", tmp_path), load("usual", tmp_path)
    ids, mask, labels = batch(random.Random(0))
    assert error_of(step(model, (ids, mask[:1], labels)), step(eager, (ids, mask[:1], labels))) < 2e-5
    with pytest.raises(eg.Error, match="failed at"):
        model(ids, mask[:2], labels)


@pytest.fixture
def kernel_runs(monkeypatch):
    """Whether each call of a Go kernel took its tensors."""
    needs_kernels()
    taken, run = [], native.Kernel.run
    monkeypatch.setattr(native.Kernel, "run", lambda *given: taken.append(run(*given)) or taken[-1])
    return taken


def test_a_tiny_step_is_one_call_of_go(kernel_runs):
    tokens = torch.randint(2, 128, (1, 10))
    eg.load(*files("phi3_lora"))(tokens, tokens)
    assert kernel_runs == [True]


def test_a_chain_makes_each_kind_of_view(kernel_runs):
    def f(_, x, y):
        made = (x * y).tanh()
        turned = made.permute(2, 0, 1).reshape(10, 6)
        spread = made[:, 1:2, -3:].expand(3, 4, 3)
        placed = torch.slice_scatter(made, made[:1] * made[2:] + 1, 0, 1, 2)
        return turned, (turned * turned).exp(), spread, placed, made.transpose(0, 1), made

    check_export(infer(Fn(f), (R(3, 4, 5), R(5)), (R(5, 4, 3).permute(2, 1, 0), R(10)[::2])))
    assert kernel_runs == [True, True]


def test_the_kernels_run_on_torchs_threads():
    assert native.openmp()


def test_the_threads_change_no_bit(tmp_path, monkeypatch):
    needs_kernels()
    decoders.eager("usual", tmp_path)
    model, inputs, results = load("usual", tmp_path), batch(random.Random(0)), []
    for count in (1, 3):
        # Only our kernels ask. ATen keeps its threads, since on some processors those do change MKL's sums.
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        results.append(step(model, inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_nan_is_traced_to_its_step_inside_a_kernel(tmp_path):
    decoders.eager("usual", tmp_path)
    model = load("usual", tmp_path)
    model.get_parameter("layers.1.up.b.weight").detach()[3, 1] = torch.nan
    with torch.autograd.set_detect_anomaly(True), pytest.raises(eg.Error, match=r"aten::mm.*NaN.*layers.1.up.b.weight"):
        model(*batch(random.Random(0)))


def test_tiles_run_on_another_device(tmp_path):
    decoders.eager("usual", tmp_path)
    model = load("usual", tmp_path, large_bytes=2, device="meta")
    results, trained = step(model, batch(random.Random(0))), sorted(model.named_parameters())
    assert [result.shape for result in results] == [(), *(parameter.shape for _, parameter in trained)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_what_the_kernels_stand_for(tmp_path):
    run_isolated(
        """
        import os, pathlib, random, decoders
        folder = pathlib.Path(sys.argv[1])
        eager = decoders.eager("usual", folder)
        least = decoders.summary("usual")["least_peak_bytes"]
        models = [decoders.load("usual", folder, memory_limit=limit) for limit in (None, least)]
        ids, mask, labels = decoders.batch(random.Random(0), 2, 70)
        batches = [(ids, mask, labels), (ids, mask[:1], labels)]
        expected = [decoders.step(eager, inputs) for inputs in batches]
        if os.fork() == 0:
            pairs = [(decoders.step(m, inputs), each) for m in models for inputs, each in zip(batches, expected)]
            os._exit(not all(decoders.error_of(*pair) < 2e-5 for pair in pairs))
        assert os.wait()[1] == 0
        """,
        tmp_path,
    )
