"""memory_limit, the predicted peak, and the arena."""

import copy
import pickle
import platform
import random
import re

import decoders
import make_decoders
import pytest
import torch
from decoders import batch, load, step, summary
from make_programs import Fn, R, infer
from support import check_export, files, linux_only, memory_bytes, run_isolated
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import executorch_go as eg
from executorch_go._engine.kernels import noise
from executorch_go._engine.memory import arena, budget
from executorch_go._engine.steps import loop
from executorch_go._model import recorded
from executorch_go._native import go, messages


@pytest.fixture
def steps_run(monkeypatch):
    """The number of steps in each call."""
    counts, run = [], loop.run

    def counting(blocks, *rest):
        counts.append(sum(len(block.calls) for block in blocks))
        run(blocks, *rest)

    monkeypatch.setattr(loop, "run", counting)
    return counts


def least_limit(name, folder, inputs, plan="fused"):
    with pytest.raises(eg.Error, match="memory_limit is 1 bytes") as refusal:
        load(name, folder, plan, memory_limit=1)(*inputs)
    assert refusal.value.code == 0x21
    return int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])


@pytest.mark.parametrize("plan", decoders.PLANS)
@pytest.mark.parametrize("name", ["usual", "dropout", "dropped_weights", "bfloat16"])
def test_the_limit_changes_no_bit(name, plan, tmp_path, steps_run):
    decoders.eager(name, tmp_path)
    inputs = batch(random.Random(0))
    expected, generator = step(load(name, tmp_path, plan), inputs), torch.get_rng_state()
    least, peak, counts = least_limit(name, tmp_path, inputs, plan), summary(name, plan)["peak_bytes"], []
    # The room for the C library, of up to half the peak, can put a small model's least limit above that peak.
    roomy = peak if least < peak else 3 * peak // 2
    for limit in (2 * peak, (roomy + least) // 2, least):
        torch.testing.assert_close(
            step(load(name, tmp_path, plan, memory_limit=limit), inputs), expected, rtol=0, atol=0
        )
        assert torch.equal(torch.get_rng_state(), generator)
        counts.append(steps_run[-1])
    assert counts[0] < counts[1] <= counts[2]


def test_a_mask_is_drawn_again_alike_whatever_another_thread_draws(tmp_path, monkeypatch):
    decoders.eager("dropout", tmp_path)
    inputs, masks, mask = batch(random.Random(0)), {}, noise.mask

    def disturbed(state, *rest):
        torch.rand(3)
        masks.setdefault(state.numpy().tobytes(), []).append((drawn := mask(state, *rest)).clone())
        return drawn

    limit = least_limit("dropout", tmp_path, inputs)
    monkeypatch.setattr(noise, "mask", disturbed)
    step(load("dropout", tmp_path, memory_limit=limit), inputs)
    twice = [each for each in masks.values() if len(each) == 2]
    assert len(masks) == 4 and twice and all(torch.equal(*pair) for pair in twice)


def test_the_least_limit_is_for_the_call_at_hand_and_comes_before_any_work(tmp_path, steps_run):
    decoders.eager("usual", tmp_path)
    long, short = batch(random.Random(0)), batch(random.Random(0), 1, 20)
    least = least_limit("usual", tmp_path, long)
    assert least == summary("usual")["least_peak_bytes"]
    model = load("usual", tmp_path, memory_limit=least - 1)
    steps_run.clear()
    with pytest.raises(eg.Error, match=rf"at least {least} bytes \(\d+MiB\).*\[\[3, 160\], "):
        model(*long)
    assert not steps_run
    step(model, short)
    step(load("usual", tmp_path), short)
    assert steps_run[0] == steps_run[-1]


def test_accelerate_takes_a_refusal_as_a_call_for_a_smaller_batch(tmp_path):
    from accelerate.utils import find_executable_batch_size

    decoders.eager("usual", tmp_path)
    inputs = batch(random.Random(0))
    model = load("usual", tmp_path, memory_limit=least_limit("usual", tmp_path, [x[:2] for x in inputs]))

    @find_executable_batch_size(starting_batch_size=3)
    def train(rows):
        model(*(x[:rows] for x in inputs)).backward()
        return rows

    assert train() == 2


@pytest.mark.parametrize("allocate", [bytearray, lambda size: torch.empty(size, dtype=torch.uint8)])
def test_a_failed_allocation_reads_as_a_refusal_does(allocate, tmp_path, monkeypatch):
    decoders.eager("dropout", tmp_path)
    monkeypatch.setattr(noise, "mask", lambda *_: allocate(2**62))
    with pytest.raises(eg.Error, match=r" out of memory\. It failed at instruction \d+ .*: \S") as failure:
        load("dropout", tmp_path)(*batch(random.Random(0)))
    assert failure.value.code == 0x21


def loss_of_an_export(folder):
    decoders.eager("usual", folder)
    return load("usual", folder)(*batch(random.Random(0)))


def loss_of_a_recorded_head(_):
    sources = [torch.zeros(4, requires_grad=True) for _ in range(3)]
    return recorded._Joint.apply([torch.tensor(1.0)], [torch.ones(4) for _ in sources], None, *sources)[0]


@pytest.mark.parametrize("make_loss", [loss_of_an_export, loss_of_a_recorded_head])
def test_backward_frees_each_gradient_once_it_is_scaled(make_loss, tmp_path):
    loss = make_loss(tmp_path)
    unscaled, alive = [StorageWeakRef(each.untyped_storage()) for each in loss.grad_fn.saved_tensors], []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.mul.Tensor:
                alive.append(sum(not each.expired() for each in unscaled))
            return operator(*args, **kwargs or {})

    with Counting():
        loss.backward()
    assert alive == list(range(len(unscaled), 0, -1))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_retained_graph_keeps_its_gradients(tmp_path):
    decoders.eager("usual", tmp_path)
    model = load("usual", tmp_path)
    loss = model(*batch(random.Random(0)))
    loss.backward(torch.tensor(0.5), retain_graph=True)
    halves = [each.grad.clone() for each in model.parameters()]
    loss.backward(torch.tensor(0.5))
    assert all(torch.equal(each.grad, 2 * half) for each, half in zip(model.parameters(), halves, strict=True))


def test_a_copy_keeps_the_limit(tmp_path):
    decoders.eager("usual", tmp_path)
    model = load("usual", tmp_path, memory_limit="1.5 KiB")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with pytest.raises(eg.Error, match="memory_limit is 1,536 bytes"):
            twin(*batch(random.Random(0)))


@pytest.mark.parametrize("through", ["load", "_load_for_executorch"])
def test_the_default_follows_what_is_available(through, tmp_path, monkeypatch, steps_run):
    decoders.eager("usual", tmp_path)
    decoders.planned_as(monkeypatch, "fused")
    monkeypatch.setattr(budget, "_NEGLIGIBLE_BYTES", 0)
    model = getattr(eg, through)(decoders.FOLDER / "usual.pte", tmp_path / "weights.ptd")
    inputs = batch(random.Random(0))
    held = model._session.runner("forward")._plan.budget._memory.held_bytes
    least = summary("usual")["least_peak_bytes"] - held

    def steps_with(limit, most):
        monkeypatch.setattr(go, "memory_room", lambda _: messages.Room(limit, most, free=most))
        model(*inputs) if through == "load" else model(inputs)
        return steps_run[-1]

    with_plenty = steps_with(2**30, 2**31)
    assert steps_with(least // 2, least) > with_plenty
    with pytest.raises(eg.Error, match=r"at least \d+ bytes.*only \d+ MiB are available"):
        steps_with(least // 4, least // 2)
    assert steps_with(2**30, 2**31) == with_plenty


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (0, "positive"),
        (-1, "positive"),
        (float("nan"), "positive"),
        ("plenty", "no size"),
        (True, "bool"),
        ([], "list"),
    ],
)
def test_a_bad_limit_is_refused(limit, message):
    with pytest.raises(eg.Error, match=f"memory_limit.*{message}"):
        eg.load(*files("phi3_lora"), memory_limit=limit)


def measured_beside(figure, *, is_limit=True):
    """One of the plan's own figures, the peak of three calls, and what they leave."""
    output = run_isolated(
        """
        import pathlib, tempfile, torch, decoders, make_decoders, executorch_go as eg
        from executorch_go import load
        from support import memory_bytes

        folder, program = pathlib.Path(tempfile.mkdtemp()), decoders.FOLDER / "many_rows.pte"
        decoders.eager("many_rows", folder)
        figure = eg.inspect(program)["methods"][0]["plan"][sys.argv[1]]
        style = make_decoders.STYLES["many_rows"]
        ids = torch.randint(make_decoders.WORDS, (style.max_batch, make_decoders.MAX_LENGTH))
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = memory_bytes("RssAnon")
        model = load(program, folder / "weights.ptd", memory_limit=figure if sys.argv[2] == "True" else None)
        for _ in range(3):
            model(ids, ids, ids).backward()
        print(figure, memory_bytes("VmHWM") - memory_bytes("RssFile") - before, memory_bytes("RssAnon") - before)
        """,
        figure,
        is_limit,
    )
    return map(float, output.split())


@linux_only
def test_the_predicted_peak_is_near_the_measured_one():
    decoders.needs_kernels()
    predicted, peak, _ = measured_beside("peak_bytes", is_limit=False)
    assert 0.75 < peak / predicted < 1.2


@linux_only
@pytest.mark.parametrize("figure", ["peak_bytes", "least_peak_bytes"])
def test_a_tight_limit_is_kept(figure):
    decoders.needs_kernels()
    limit, peak, _ = measured_beside(figure)
    # A quarter of a limit this small is room for the C library, which uses more or less of it by chance.
    assert 0.6 < peak / limit < 1


@linux_only
def test_a_call_that_is_short_of_memory_gives_freed_pages_back(monkeypatch):
    # No tensor then lies in the arena.
    monkeypatch.setenv("EXECUTORCH_GO_KERNELS", "0")
    limit, _, left = measured_beside("least_peak_bytes")
    assert left < limit * 0.6


@linux_only
def test_a_short_batch_gives_back_what_a_long_one_left_under_a_tight_limit(tmp_path):
    decoders.needs_kernels()
    output = run_isolated(
        """
        import pathlib, torch, decoders, executorch_go as eg
        from executorch_go import load
        from executorch_go._engine.memory.budget import Budget
        from support import memory_bytes

        folder, program = pathlib.Path(sys.argv[1]), decoders.FOLDER / "many_rows.pte"
        decoders.eager("many_rows", folder)
        limit, before = eg.inspect(program)["methods"][0]["plan"]["least_peak_bytes"], memory_bytes("RssAnon")
        model = load(program, folder / "weights.ptd", memory_limit=limit)

        def left_by(*shape):
            ids = torch.randint(100, shape)
            model(ids, ids, ids).backward()
            return memory_bytes("RssAnon") - before

        for rows in (256, 90):
            left, in_arena = left_by(rows, 160), Budget._latest().pooled
            print(left / limit, left_by(3, 5) / in_arena)
        """,
        tmp_path,
    )
    long, after_long, middle, after_middle = map(float, output.split())
    assert max(long, middle) < 1
    # After a tiny call, only the arena of the call before it is left, and not that of the longest.
    assert max(after_long, after_middle) < 1.25


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN keeps less elsewhere")
def test_a_limit_bounds_onednns_caches_though_they_are_in_use(tmp_path, monkeypatch):
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        monkeypatch.delenv(name, raising=False)
    output = run_isolated(
        """
        import pathlib, random, torch, decoders
        from support import memory_bytes

        def growth_over(lengths):
            before = memory_bytes("RssAnon")
            for length in lengths:
                # Unlike torch.mm, this reaches oneDNN on a processor without bfloat16 instructions too.
                y = torch.ops.mkldnn._linear_pointwise(torch.ones(length, 70), torch.ones(70, 70), None, "none", [], "")
                assert y.eq(70).all()
            return (memory_bytes("RssAnon") - before) / len(lengths)

        folder = pathlib.Path(sys.argv[1])
        decoders.eager("usual", folder)
        growth_over([2])
        for limit, first in [("4GiB", 10), ("24MiB", 100)]:
            decoders.load("usual", folder, memory_limit=limit)(*decoders.batch(random.Random(0), 1, 5))
            growth_over(range(first, first + 40))
            print(growth_over(range(first + 40, 3 * first + 60)))
        """,
        tmp_path,
    )
    with_room, without = map(float, output.split())
    assert with_room > 2**14 and without < with_room / 10


def test_a_nan_is_traced_into_a_kernel_before_which_pages_are_given_back(tmp_path):
    decoders.eager("many_rows", tmp_path)
    ids = torch.randint(make_decoders.WORDS, (make_decoders.STYLES["many_rows"].max_batch, make_decoders.MAX_LENGTH))
    program = decoders.FOLDER / "many_rows.pte"
    limit = eg.inspect(program)["methods"][0]["plan"]["least_peak_bytes"]
    model = eg.load(program, tmp_path / "weights.ptd", memory_limit=limit)
    model.get_parameter("layers.0.up.a.weight").detach()[0, 1] = torch.nan
    with torch.autograd.set_detect_anomaly(True), pytest.raises(eg.Error, match=r"aten::mm.*NaN.*layers.0.up.a.weight"):
        model(ids, ids, ids)


def test_an_output_is_not_made_in_the_arena(monkeypatch):
    made = infer(Fn(lambda _, x: (x * x).tanh().sin().exp().t()), (R(512, 512),))
    holds, asked = arena._Arena.holds, []
    monkeypatch.setattr(arena._Arena, "holds", lambda *given: asked.append(holds(*given)) or asked[-1])
    decoders.needs_kernels()
    check_export(made)
    assert asked == [False]


@linux_only
def test_a_traceback_does_not_keep_the_arenas_pages():
    def work():
        arena.empty([2**26], torch.uint8).fill_(1)
        raise KeyboardInterrupt(memory_bytes("RssAnon"))

    with pytest.raises(KeyboardInterrupt) as kept:
        arena.Pool().lend(2**26).run(work)
    assert memory_bytes("RssAnon") < kept.value.args[0] - (48 << 20)


def run_in(pool, size, work):
    loan = pool.lend(size)
    outputs = loan.run(work)
    loan.end()
    return outputs


@linux_only
def test_a_shrunken_arena_keeps_only_its_first_pages():
    pool, size = arena.Pool(), 2**22
    run_in(pool, size, lambda: [arena.empty([size], torch.uint8).fill_(1).sum()])
    pool.shrink(size // 2)
    first, rest = run_in(pool, size, lambda: [half.clone() for half in arena.empty([size], torch.uint8).chunk(2)])
    assert first.all() and not rest.any()


def test_the_arena_reuses_memory_only_once_no_view_of_it_is_left():
    pool, size = arena.Pool(), 2**20

    def work():
        first = arena.empty([size], torch.uint8)
        address, view = first.data_ptr(), first[5:]
        del first
        second = arena.empty([size], torch.uint8)
        assert second.data_ptr() == address + size
        del view, second
        joined = arena.empty([2 * size], torch.uint8).fill_(7)
        assert joined.data_ptr() == address
        too_large = arena.empty([8 * size], torch.uint8)
        assert not address <= too_large.data_ptr() < address + 4 * size
        return [joined, address]

    (first, address), (second, again) = run_in(pool, 2 * size, work), run_in(pool, size, work)
    assert address == again and address not in (first.data_ptr(), second.data_ptr())
    assert first.zero_().max() == 0 and second.min() == 7
    assert not arena.is_open()
