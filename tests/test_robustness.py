"""What must never end the process. Each such test runs in one of its own."""

import os
import re
import sys
import threading

import pytest
import torch
from make_programs import Fn, R, train, write
from support import FORMATS, assert_same, calls, files, replay, run_isolated
from torch import nn

import executorch_go as eg
from executorch_go._cli import main
from executorch_go._engine.steps import loop
from executorch_go._native import go

PHI3 = "phi3_lora_split"


@pytest.mark.slow
def test_damaged_files():
    results, refusals = run_isolated("import mutate; mutate.main(0, 150)", timeout=600).split()[-2:]
    assert int(results) > 500 and int(refusals) > 500


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: p.write_bytes((FORMATS / "ours_1.ptd").read_bytes()), r"it is a \.ptd data file"),
        (lambda p: p.write_bytes((FORMATS / "bundle_1.4.bpte").read_bytes()), r"it is a \.bpte"),
        (lambda p: p.write_bytes((FORMATS / "small.safetensors").read_bytes()), "it is a safetensors file"),
        (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "Git LFS pointer"),
        (lambda p: torch.save({}, p), r"torch\.save"),
        (lambda p: torch.save({}, p, _use_new_zipfile_serialization=False), r"torch\.save"),
        (lambda p: p.mkdir(), "is a folder"),
        (lambda p: os.mkfifo(p), "not a regular file"),
        (lambda p: p.touch(), "it is empty"),
        (lambda p: p.write_bytes(files("phi3_lora")[0].read_bytes()[:9000]), "should have 240384 bytes and has 9000"),
    ],
)
def test_the_wrong_file_is_named(make, message, tmp_path):
    make(tmp_path / "model.pte")
    with pytest.raises(eg.Error, match=rf"model\.pte.*{message}"):
        eg.load(tmp_path / "model.pte")


def test_a_program_given_as_data():
    with pytest.raises(eg.Error, match=r"as a \.ptd data file: it is a \.pte program"):
        eg.load(files("phi3_lora")[0], files("phi3_lora")[0])


def test_padded_linked_and_oddly_named_files(tmp_path):
    program, data = files(PHI3, tmp_path)
    (folder := tmp_path / os.fsdecode(b"mod\xc3\xa8le \xff")).mkdir()
    for path in (program, *data):
        path.write_bytes(path.read_bytes() + bytes(5000))
        (folder / path.name).symlink_to(path)
    folder.chmod(0o555)
    replay(eg._load_for_executorch(folder / program.name, [folder / path.name for path in data]), calls(PHI3))


@pytest.mark.parametrize(
    "change", ["base.write_bytes(b'')", "base.write_bytes(base.read_bytes())", "program.write_bytes(b'')"]
)
def test_overwritten_while_loaded(change, tmp_path):
    run_isolated(
        f"""
        import pathlib, pytest, torch, support, executorch_go as eg
        program, (adapter, base) = support.files({PHI3!r}, pathlib.Path(sys.argv[1]))
        model, given = eg.load(program, [base, adapter]), support.inputs({PHI3!r})
        model(*given)
        {change}
        with pytest.raises(eg.Error, match="changed since it was loaded"):
            model(*given)
        model.save(saved := base.with_name("saved.ptd"))
        model.save_peft(base.with_name("peft"), 16)
        torch.testing.assert_close(eg.load_ptd(saved), dict(model.state_dict()))
        """,
        tmp_path,
    )


@pytest.mark.skipif(sys.platform == "win32", reason="Windows denies the write")
def test_a_write_during_a_call_is_an_error(tmp_path, monkeypatch):
    program, (adapter, base) = files(PHI3, tmp_path)
    model, run = eg.load(program, [base, adapter]), loop.run

    def run_during_a_write(*arguments):
        with base.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(bytes(4))
        run(*arguments)

    monkeypatch.setattr(loop, "run", run_during_a_write)
    with pytest.raises(eg.Error, match=r"base.ptd' changed since it was loaded"):
        model(*calls(PHI3)[0]["inputs"])


def test_replaced_or_deleted_files_keep_working(tmp_path):
    program, data = files(PHI3, tmp_path)
    module = eg._load_for_executorch(program, data)
    os.replace(data[0], data[1])
    program.unlink()
    replay(module, calls(PHI3))


@pytest.fixture
def wide_export(kept_export):
    """Large enough for our kernels and for a parallel region."""
    frozen = nn.Linear(1024, 1024).requires_grad_(False)
    model = Fn(lambda s, x: s.frozen(s.lora(x)).tanh().square().mean(), lora=nn.Linear(3, 1024), frozen=frozen)
    return kept_export("wide", lambda: train(model, (R(48, 3),)))


def test_a_fault_inside_our_kernels_is_an_error(wide_export, tmp_path):
    if not go.instruction_set():
        pytest.skip("no kernels for this processor")
    run_isolated(
        """
        import os, pytest, torch, executorch_go as eg
        from executorch_go._engine.kernels import native
        eg.save_ptd({"w": torch.ones(1024, 1024)}, sys.argv[1])
        weight = eg.load_ptd(sys.argv[1])["w"]
        os.truncate(sys.argv[1], 0)
        with pytest.raises(eg.Error, match="changed since it was loaded"):
            native.Kernel("product", b"{}").run((torch.ones(4, 1024), weight, torch.empty(4, 1024)))
        """,
        tmp_path / "w.ptd",
    )


def test_threads_with_a_close_among_them():
    run_isolated(
        f"""
        import concurrent.futures, gc, support, executorch_go as eg
        module, recorded = eg._load_for_executorch(*support.files({PHI3!r})), support.calls({PHI3!r})
        def work(turn):
            try:
                return module.close() if turn == 60 else module.forward(recorded[turn % 2]["inputs"])
            except eg.Error as failure:
                assert "closed" in str(failure)
        results = list(concurrent.futures.ThreadPoolExecutor(8).map(work, range(120)))
        del module
        gc.collect()
        assert results[0] and not results[-1]
        for turn, outputs in enumerate(results):
            if outputs:
                support.assert_same(outputs, recorded[turn % 2]["outputs"])
        """
    )


def test_calls_from_threads_lose_no_update():
    module = eg._load_for_executorch(*files("counter_state"))
    threads = [threading.Thread(target=lambda: [module(torch.ones(2)) for _ in range(200)]) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert_same(module(torch.zeros(2)), [torch.full((2,), 2 * 805.0)])


def test_fork_and_spawn(wide_export):
    run_isolated(
        """
        import gc, multiprocessing, threading, pytest, torch, support, executorch_go as eg
        torch.set_num_threads(2)
        path, x = sys.argv[1] + "/model.pte", torch.randn(48, 3)
        model, doomed = eg.load(path), [eg.load(path)]
        model.lora.bias.data += 1
        (loss := model(x)).backward()

        def child():
            doomed.clear()
            gc.collect()
            support.assert_same(model.to("cpu")(x), loss)
            with torch.no_grad():
                support.assert_same(model(x), loss.detach())
            with pytest.raises(eg.Error, match="spawn"):
                eg.load(path)

        # The fork comes while another thread holds the model's lock.
        holder = threading.Thread(target=model._session.lock.acquire)
        spawned = multiprocessing.get_context("spawn").Pool(1).apply(support.without_gradients, (model, x))
        support.assert_same(torch.tensor(spawned), loss.detach())
        for batch in torch.utils.data.DataLoader(torch.randn(96, 3), 48, num_workers=2, multiprocessing_context="fork"):
            model(batch).backward()
        holder.start(), holder.join()
        support.in_a_forked_child(child)
        """,
        wide_export,
    )


def test_a_child_may_start_go_if_its_parent_has_not():
    run_isolated(
        f"""
        import torch, support, executorch_go as eg
        torch.ones(1 << 22).exp(), eg.load
        work = lambda: support.replay(eg._load_for_executorch(*support.files({PHI3!r})), support.calls({PHI3!r}))
        support.in_a_forked_child(work)
        """
    )


@pytest.mark.slow
def test_nothing_leaks():
    run_isolated(
        """
        import gc, os, re, torch, support, executorch_go as eg
        from executorch_go._native import go
        name = "train_external_mutable"
        paths, given = support.files(name), support.inputs(name)

        def work(calls, cycles):
            model = eg.load(*paths)
            for _ in range(calls):
                model(*given).backward()
            for _ in range(cycles):
                with eg.load(*paths) as other:
                    other(*given)
                    closed.append(other._session)
                eg.load_ptd(paths[1])
            del model
            maps = open("/proc/self/maps").read()
            counts = len(os.listdir("/proc/self/fd")), maps.count(name), go.handle_count()
            closed.clear()
            gc.collect()
            return counts, int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])

        closed = []
        before, after = work(1000, 300), work(10_000, 1000)
        assert after[0] == before[0] and after[0][1:] == (0, 0), (before, after)
        assert after[1] - before[1] < 8 * 1024, (before, after)
        """
    )


def test_names_from_a_file_stay_text(tmp_path, capsys):
    hostile = "<b>\x1b[2J\n"
    made = train(Fn(lambda s, x: s.AAAAAAAA(x).sum(), AAAAAAAA=nn.Linear(2, 1)), (R(2),))
    write(made, tmp_path)
    path = tmp_path / "model.pte"
    path.write_bytes(path.read_bytes().replace(b"AAAAAAAA", hostile.encode()).replace(b"forward", b"<i>\x1b[1m"))
    model, report = eg.load(path), eg.inspect(path)
    with pytest.raises(eg.Error) as caught:
        model.run_method("other")
    for text in (repr(model), repr(report), str(caught.value), repr(eg._load_program(path).method_meta("<i>\x1b[1m"))):
        assert "\x1b" not in text and r"<i>\x1b" in text
    assert "&lt;b&gt;" in report._repr_html_() and not {"<b>", "<i>"} & set(re.findall("<.>", report._repr_html_()))
    assert f"{hostile}.weight" in model.state_dict()
    assert main(["inspect", "--plan", str(path)]) == 0
    plan = capsys.readouterr().out
    assert "\x1b" not in plan and r"<i>\x1b" in plan and r"<b>\x1b[2J\n" in plan
