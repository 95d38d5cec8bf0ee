import importlib.metadata
import json
import os
import re
import shlex
import struct
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FORMATS, cli, files, linux_only, run_isolated

import executorch_go as eg
from executorch_go import _cli

PROGRAM, (ADAPTER, BASE) = files("phi3_lora_split")


def test_inspect(capsys):
    assert cli("inspect", PROGRAM, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report == eg.inspect(PROGRAM)
    (method,) = report["methods"]
    assert [len(method[part]) for part in ("inputs", "outputs", "trainable", "keys_needed")] == [2, 1, 8, 25]
    assert method["operators"]["aten::mm.out"] == 40 and method["inputs"][0]["sizes"] == [1, 10]
    for path, text in [
        (PROGRAM, "lora_A.default.weight"),
        (files("delegated_xnnpack")[0], "XnnpackBackend"),
        (FORMATS / "bundle_1.4.bpte", "test cases"),
        (FORMATS / "ours_1.ptd", "bfloat16[]"),
    ]:
        assert cli("inspect", path) == 0 and text in capsys.readouterr().out
    assert cli("inspect", __file__) == 1 and "unknown identifier" in capsys.readouterr().err


def test_inspect_leads_with_a_summary_that_fits_a_screen(tmp_path, capsys):
    names = [f"layers.{layer}.{part}.weight" for layer in range(40) for part in ("up", "down")]
    others = {f"odd{number}": torch.zeros(1) for number in range(300)}
    eg.save_ptd({name: torch.zeros(9 if "down" in name else 3) for name in names} | others, path := tmp_path / "a.ptd")
    lines = repr(report := eg.inspect(path)).splitlines()
    assert len(lines) < 24 and lines[2] == "380 keys, 3.12kB" and "and 287 more" in lines[-2]
    assert [line.split() for line in lines[3:5]] == [
        ["layers.{0-39}.down.weight", "40", "x", "float32[9]", "1.44kB"],
        ["layers.{0-39}.up.weight", "40", "x", "float32[3]", "480B"],
    ]
    page = report._repr_html_()
    assert len(page) < 15_000 and "<details><summary>keys" in page and "odd90" not in page.partition("<details>")[0]
    assert cli("inspect", path, "--all") == 0
    assert {*names, *others} < set(capsys.readouterr().out.split())


def test_inspect_predicts_an_exports_memory_for_one_row(run):
    (method,) = (report := eg.inspect(run))["methods"]
    plan = method["plan"]
    assert plan["one_row"]["tokens"] == 16 and plan["one_row"]["peak_bytes"] < plan["peak_bytes"]
    assert "for one row of 16 tokens" in repr(report) and len(repr(report).splitlines()) < 24


def test_help_groups_the_commands_and_has_a_valid_example_of_each(capsys):
    def help_of(*arguments):
        with pytest.raises(SystemExit, match="0"):
            cli(*arguments, "--help")
        return capsys.readouterr().out

    overview = help_of()
    assert len(re.findall(r"^[A-Z].*:$", overview, re.MULTILINE)) == 3
    examples = [shlex.split(line) for line in re.findall(r"\$ executorch-go (.*)", overview)]
    with pytest.raises(SystemExit, match="2"):
        cli("other")
    assert {example[0] for example in examples} == set(re.findall(r"\w+", capsys.readouterr().err.split("from")[1]))
    for example in examples:
        _cli._parser().parse_args(example)
        assert f"example:\n  executorch-go {example[0]} " in help_of(example[0])


@linux_only
def test_inspect_reads_no_weights(tmp_path):
    path, size = tmp_path / "base.ptd", 15 * 2**30
    eg.save_ptd({"w": b"x" * 0x1234}, path)
    path.write_bytes(path.read_bytes().replace(struct.pack("<Q", 0x1234), struct.pack("<Q", size)))
    os.truncate(path, size + 4096)
    run_isolated(
        """
        import re, executorch_go as eg
        eg.inspect(sys.argv[2])
        def touched():
            read = int(re.search(r"rchar: (\\d+)", open("/proc/self/io").read())[1])
            return read + 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
        before = touched()
        assert eg.inspect(sys.argv[1])["keys"] == [{"name": "w", "bytes": 15 * 2**30}]
        assert touched() - before < 8 << 20
        """,
        path,
        BASE,
        fresh=True,
    )


def test_verify(capsys, tmp_path):
    (foreign := tmp_path / "foreign.pte").write_bytes(PROGRAM.read_bytes().replace(b"aten::mm", b"ours::mm"))
    for arguments, status, text in [
        ([PROGRAM, BASE, ADAPTER], 0, "ok"),
        ([FORMATS / "bundle_1.4.bpte", FORMATS / "external_1.4.ptd"], 0, "ok"),
        ([PROGRAM, BASE], 1, "lora_A"),
        ([foreign, BASE], 1, "ours::mm.out"),
        ([BASE], 1, "it is a .ptd"),
        ([files("view_of_map_operand")[0]], 1, "nothing wrote"),
        ([tmp_path / "absent"], 1, "cannot open"),
    ]:
        assert cli("verify", *arguments) == status and text in capsys.readouterr().out
    for wrong in (["verify"], [], ["convert", BASE, "out.txt"]):
        with pytest.raises(SystemExit, match="2"):
            cli(*wrong)


def test_verify_a_program_with_delegates(exporter, capsys):
    assert cli("verify", files("delegated_xnnpack")[0]) == 0 and "ok" in capsys.readouterr().out


def test_convert_and_merge(tmp_path, capsys):
    image = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    extra = {"image": image, "flag": torch.tensor(True), "none": torch.ones(0, 2), "half": torch.rand(3).bfloat16()}
    eg.save_ptd(extra, tmp_path / "extra.ptd")
    expected = eg.load_ptd([BASE, ADAPTER]) | extra
    assert cli("convert", BASE, ADAPTER, tmp_path / "extra.ptd", tmp_path / "all.safetensors") == 0
    assert "100%" in capsys.readouterr().err
    torch.testing.assert_close(load_file(tmp_path / "all.safetensors"), expected, rtol=0, atol=0)
    save_file({key: value.contiguous() for key, value in extra.items()}, tmp_path / "theirs.safetensors")
    assert cli("convert", BASE, ADAPTER, tmp_path / "theirs.safetensors", tmp_path / "all.ptd") == 0
    torch.testing.assert_close(eg.load_ptd(tmp_path / "all.ptd"), expected, rtol=0, atol=0)

    assert cli("convert", BASE, tmp_path / "all.ptd") == 1 and "--force" in capsys.readouterr().err
    assert cli("convert", BASE, tmp_path / "all.ptd", "--force") == 0
    assert cli("convert", FORMATS / "ours_1.ptd", tmp_path / "b.safetensors") == 1 and "blob" in capsys.readouterr().err


def test_it_starts_without_torch(tmp_path):
    run_isolated(
        """
        import runpy, pytest
        program, base, adapter, out = sys.argv[1:]
        inspections = (["inspect", program], ["inspect", "--plan", program])
        for sys.argv[1:] in (*inspections, ["verify", program, base, adapter], ["convert", base, out]):
            with pytest.raises(SystemExit, match="0"):
                runpy.run_module("executorch_go", run_name="__main__")
        assert "torch" not in sys.modules
        """,
        *(PROGRAM, BASE, ADAPTER, tmp_path / "out.safetensors"),
        fresh=True,
    )


def test_the_installed_command_tells_its_version():
    declared = importlib.metadata.version("executorch_go")
    assert eg.__version__ == declared
    assert subprocess.check_output(["executorch-go", "--version"], text=True) == f"executorch-go {declared}\n"
