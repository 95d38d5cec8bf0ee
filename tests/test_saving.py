"""Where a save may write, and what it leaves behind."""

import os
import shutil
import subprocess
import sys
import time

import pytest
import torch
from support import FORMATS, files, inputs, make_old, needs_links

import executorch_go as eg
from executorch_go import _cli

TOKENS = inputs("phi3_lora_external")


def closed(model, base):
    model.close()
    return base


def renamed(model, base):
    return base.parent.rename(base.parent.with_name("moved")) / base.name


def replaced_by_a_copy(model, base):
    if sys.platform == "win32":
        pytest.skip("os.replace refuses a loaded file")
    os.replace(shutil.copy(base, base.with_name("copy")), base)
    return base


def linked(model, base):
    (link := base.with_name("link.ptd")).symlink_to(base)
    return link


@pytest.mark.parametrize(
    "change", [lambda model, base: base, closed, renamed, replaced_by_a_copy, pytest.param(linked, marks=needs_links)]
)
@pytest.mark.parametrize("source", [str, lambda path: path.read_bytes()])
def test_saving_does_not_destroy_the_base(change, source, tmp_path):
    program, (base,) = files("phi3_lora_external", tmp_path)
    model, before = eg.load(source(program), source(base)), base.read_bytes()
    base = change(model, base)
    for path, message in [(base, "would lose 17 other keys"), (base.with_name("model.pte"), "the program itself")]:
        with pytest.raises(eg.Error, match=message):
            model.save(path)
    assert base.read_bytes() == before


def test_saving_does_not_destroy_the_base_of_a_target(tmp_path):
    program, (adapter, base) = files("phi3_lora_split", tmp_path)
    model = eg.load(*files("phi3_lora"))
    with pytest.raises(eg.Error, match="would lose 17 other keys"):
        model.save(base, target=program)
    model.save(adapter, target=program)


def test_what_may_be_saved_over(tmp_path):
    program, (base,) = files("phi3_lora_external", tmp_path)
    model = eg.load(program, base)
    model.save(base, complete=True)
    assert eg.load(program, base)(*TOKENS) == model(*TOKENS)
    for old in (b"", b"text", (FORMATS / "ours_1.ptd").read_bytes()):
        (path := tmp_path / "a.ptd").write_bytes(old)
        for _ in range(2):
            model.save(path)
        assert eg.load_ptd(path).keys() == model.state_dict().keys()


def test_killed_saves_do_not_pile_up(tmp_path):
    job = (
        "import numpy, sys, executorch_go as eg; eg.save_ptd({'a': numpy.broadcast_to(1, (1 << 15,) * 2)}, sys.argv[1])"
    )
    for step in range(2):
        before = set(os.listdir(tmp_path))
        with subprocess.Popen([sys.executable, "-c", job, tmp_path / f"step-{step}.ptd"]) as process:
            while process.poll() is None and not set(os.listdir(tmp_path)) - before:
                time.sleep(0.005)
            process.kill()
        assert len(os.listdir(tmp_path)) == 1
        if sys.platform == "win32":
            make_old(tmp_path.iterdir())
    eg.save_ptd({"a": b"x"}, tmp_path / "last.ptd")
    assert os.listdir(tmp_path) == ["last.ptd"]


@needs_links
def test_dangling_links_and_long_names(tmp_path):
    model, store = eg.load(*files("phi3_lora")), eg.NamedDataStore()
    store.add("a", b"x", tag="t" * 251)
    for name, save in {"file": model.save, "folder": store.save, "adapter": lambda p: model.save_peft(p, 16)}.items():
        (link := tmp_path / name).symlink_to(name * 30)
        save(link)
        assert link.is_symlink() and (tmp_path / (name * 30)).exists()
    with pytest.raises(eg.Error, match="name too long"):
        model.save(tmp_path / ("x" * 256))
    with pytest.raises(eg.Error, match="null character"):
        model.save_peft("a\0b", 16)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    program, _ = files("phi3_lora", tmp_path)
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(program.parent))
    monkeypatch.chdir(tmp_path)
    model, store = eg.load("~/model.pte"), eg.NamedDataStore()
    model.save("~/a.ptd")
    model.save_peft("~/adapter", 16)
    for path in ("~/a.ptd", "~/adapter"):
        model.load_adapter(path)
    store.add("a", torch.ones(1), tag="b")
    assert store.save("~/store") == [program.parent / "store/b.ptd"]
    assert [_cli.main(["convert", "~/a.ptd", "~/a.safetensors"]) for _ in range(2)] == [0, 1]
    with pytest.raises(eg.Error, match="the program itself"):
        model.save("~/model.pte")
    assert os.listdir(tmp_path) == ["phi3_lora"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_an_adapters_configuration_must_be_a_small_file(tmp_path):
    model, config = eg.load(*files("phi3_lora")), tmp_path / "adapter_config.json"
    model.save_peft(tmp_path, 16)
    os.truncate(config, 10_000_001)
    with pytest.raises(eg.Error, match="past the limit"):
        model.load_adapter(tmp_path)
    config.unlink()
    os.mkfifo(config)
    with pytest.raises(eg.Error, match="not a regular file"):
        model.load_adapter(tmp_path)
