"""`executorch-go diff` and `executorch_go.diff`."""

import json
import math
import re
import shutil
import sys

import checkpoints
import planted
import pytest
import torch
from make_programs import Fn, R, infer
from safetensors.torch import save_file
from support import FORMATS, PROGRAMS, edit_json, files, inputs, run_isolated
from torch import nn

import executorch_go as eg
from executorch_go._cli import main

FOLDER = PROGRAMS / planted.CASE
PROGRAM, (ADAPTER, BASE) = files(planted.CASE)


def cli(*arguments):
    return main(["diff", *map(str, arguments)])


@pytest.fixture
def of_tensors(tmp_path):
    def compare(old, new):
        eg.save_ptd(old, tmp_path / "old.ptd")
        eg.save_ptd(new, tmp_path / "new.ptd")
        return eg.diff(tmp_path / "old.ptd", tmp_path / "new.ptd")

    return compare


@pytest.fixture
def of_modules(tmp_path):
    def compare(old, new, *given, **config):
        for name, module in (("old", old), ("new", new)):
            (tmp_path / f"{name}.pte").write_bytes(infer(module, given, **config)[0].buffer)
        return eg.diff(tmp_path / "old.pte", tmp_path / "new.pte", inputs=given)

    return compare


def test_keys_are_ranked_by_their_relative_change(of_tensors):
    same, small, large, noise = R(7), R(300, 300) * 100, R(5) / 100, R(300, 300)
    found = of_tensors(
        {"same": same, "small": small, "large": large, "gone": R(2), "grown": R(3)},
        {"same": same, "small": small + noise, "large": large * 1.5, "fresh": R(4), "grown": R(4)},
    )
    assert [(key["key"], key["change"]) for key in found["keys"]] == [
        ("grown", "changed"),
        ("large", "changed"),
        ("small", "changed"),
        ("gone", "dropped"),
        ("fresh", "added"),
    ]
    values = found["keys"][2]["values"]
    assert values["relative_change"] == pytest.approx(float(noise.norm() / small.norm()), rel=1e-4)
    assert values["factor"] is None and values["differing"] == int((small + noise != small).sum())
    assert "'grown' went from float32[3] to float32[4]\n  'large' was scaled by 1.5\n" in str(found)


@pytest.mark.parametrize(
    ("old", "new", "sentence"),
    [
        (torch.zeros(2), torch.ones(2), "changed in 2 of 2 elements, from all zeros"),
        (
            torch.ones(2),
            torch.tensor([1, math.nan]),
            "changed in 1 of 2 elements, to or from values that are not finite",
        ),
        (torch.ones(2), torch.ones(2).bfloat16(), "went from float32[2] to bfloat16[2]"),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "changed"),
        (b"abc", b"abd", "changed in 1 byte"),
    ],
)
def test_changes_that_have_no_ratio(old, new, sentence, of_tensors):
    assert str(of_tensors({"k": old}, {"k": new})) == f"keys\n  'k' {sentence}"


def test_a_renamed_key_is_one_line_and_its_name_stays_text(of_tensors):
    weight = R(3)
    assert str(of_tensors({"a": weight}, {"b\n\x1b[2J": weight})) == "keys\n  'a' was renamed to 'b\\n\\x1b[2J'"


@pytest.mark.parametrize(
    "dtype",
    "float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz float16 bfloat16 int8 uint8 int16 uint16".split(),
)
def test_every_code_of_a_narrow_dtype_has_torchs_value(dtype, of_tensors):
    dtype = getattr(torch, dtype)
    codes = torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize]).view(dtype)
    (change,) = of_tensors({"k": codes}, {"k": codes.double()})["keys"]
    assert change["values"] is None


@pytest.mark.parametrize("dtype", "float64 int32 int64 uint32 uint64 complex64 complex128".split())
def test_the_change_in_a_wide_dtype(dtype, of_tensors):
    old, new = (torch.tensor(values).to(getattr(torch, dtype)) for values in ([3, 4], [3, 5]))
    assert str(of_tensors({"k": old}, {"k": new})) == "keys\n  'k' changed by 20%, in 1 of 2 elements"


def test_the_form_of_a_file_is_no_difference(tmp_path):
    tensors = {"image": R(2, 3, 4, 5), "nan": torch.tensor(math.nan), "none": R(0, 2)}
    eg.save_ptd(tensors | {"image": tensors["image"].to(memory_format=torch.channels_last)}, tmp_path / "a.ptd")
    assert eg.DataMap(tmp_path / "a.ptd").layout("image").dim_order == (0, 2, 3, 1)
    save_file(tensors, tmp_path / "b.safetensors", {"format": "pt"})
    assert str(eg.diff(tmp_path / "a.ptd", tmp_path / "b.safetensors")) == "no differences"

    main(["convert", str(FORMATS / "packed_1.ptd"), str(tmp_path / "expanded.safetensors")])
    assert not eg.diff(FORMATS / "packed_1.ptd", tmp_path / "expanded.safetensors")


def test_where_a_program_keeps_its_weights_is_no_difference():
    assert not eg.diff(PROGRAMS / "phi3_lora_external", FOLDER, inputs=inputs(planted.CASE))


@pytest.mark.parametrize("case", sorted(path.name for path in PROGRAMS.iterdir()))
def test_a_program_equals_its_copy(case, tmp_path):
    program, _ = files(case, into=tmp_path)
    assert not eg.diff(PROGRAMS / case, program.parent)


@pytest.mark.parametrize(
    ("fault", "near"),
    [
        ("scaled weight", planted.SCALED),
        ("swapped keys", planted.SWAPPED[0]),
        ("alpha", f"{planted.LAYERS}.0.self_attn.qkv_proj.lora_B.default.weight"),
        ("epsilon", f"{planted.LAYERS}.0.input_layernorm.weight"),
    ],
)
def test_a_planted_fault_is_all_that_is_listed_and_its_layer_is_named(fault, near, tmp_path):
    program, data, given = planted.plant(fault, tmp_path)
    _, line = str(eg.diff(PROGRAM, program, old_data=[ADAPTER, BASE], new_data=data)).splitlines()
    assert re.search(planted.NAMES[fault], line)
    run = eg.diff(FOLDER, program.parent, inputs=given)["run"]
    assert run["first_step"]["nearest_weight"] == near
    changes = [output["relative_change"] for output in run["outputs"]]
    assert len(changes) > 1 and changes == sorted(changes, reverse=True)


def test_graphs_that_come_to_the_same_do_not_part():
    found = eg.diff(PROGRAMS / "phi3_lora", PROGRAMS / "phi3_lora_stock_silu", inputs=inputs("phi3_lora"))
    assert (found["run"]["first_step"], found["run"]["outputs"], found["keys"]) == (None, [], [])
    assert {"operator": "aten::empty_permuted.out", "old": 0, "new": 2} in found["methods"][0]["operators"]


def test_a_step_that_was_added_is_found_between_its_layers(of_modules):
    layers = {name: nn.Linear(4, 4, bias=False) for name in ("first", "second", "third")}
    old = Fn(lambda s, x: s.third(s.second(s.first(x))).sum(), **layers)
    new = Fn(lambda s, x: s.third(s.second(s.first(x.clone())).tanh()).sum(), **layers)
    text = str(of_modules(old, new, R(3, 4)))
    assert re.search(r"they part at instruction \d+ \(aten::mm.out\).*\n.*a step was added at .*aten::tanh.out", text)
    assert "calls of aten::tanh.out went from 0 to 1" in text and "\nkeys" not in text


def test_a_step_that_was_added_at_the_end(of_modules):
    layer = nn.Linear(4, 4)
    found = of_modules(Fn(lambda s, x: s.net(x), net=layer), Fn(lambda s, x: s.net(x).softmax(-1), net=layer), R(3, 4))
    assert re.search(r"they part at .*\n  just before that, a step was added at .*softmax", str(found))


def test_the_change_of_a_step_with_large_values(of_modules):
    old, new = (Fn(lambda s, x, factor=factor: (x * 1e4 + 1e5) * factor) for factor in (2, 2.1))
    assert of_modules(old, new, R(64, 64))["run"]["first_step"]["relative_change"] == pytest.approx(0.05, rel=0.2)


def test_values_that_another_key_had_do_not_hide_the_change(of_tensors):
    found = of_tensors({"c": torch.ones(2), "d": torch.zeros(2)}, {"c": torch.zeros(2), "d": torch.full((2,), 2.0)})
    assert "'c' was scaled by 0, and has the values that 'd' had" in str(found)


def test_data_that_is_given_joins_that_of_a_folder(tmp_path):
    folders = [planted.plant(fault, tmp_path / str(fault))[0].parent for fault in (None, "scaled weight")]
    assert len(eg.diff(*folders, data=BASE)["keys"]) == 1
    for folder in folders:
        (folder / "base.ptd").unlink()
    assert len(eg.diff(*folders, data=BASE)["keys"]) == 1
    for folder in folders:
        (folder / "model.pte").unlink()
    assert len(eg.diff(*folders)["keys"]) == 1


def test_an_export_and_its_trained_adapter(tmp_path):
    model = eg.load(run := checkpoints.export("llama", tmp_path))
    name, parameter = next(model.named_parameters())
    parameter.data += 1
    model.save(tmp_path / "trained.ptd")
    found = eg.diff(run, run, new_data=tmp_path / "trained.ptd", inputs={"input_ids": [[3, 4, 5]]})
    assert [key["key"] for key in found["keys"]] == [name, "__lora_alpha__"]
    model.save_peft(tmp_path / "peft")
    with pytest.raises(eg.Error, match="is a PEFT folder"):
        eg.diff(run, run, new_data=tmp_path / "peft")


def test_two_checkpoints_with_other_settings(tmp_path):
    old = checkpoints.write("llama", tmp_path / "old")
    config = shutil.copytree(old, tmp_path / "new") / "config.json"
    edit_json(config, rms_norm_eps=0.5)
    assert re.fullmatch(r"settings\n  rms_norm_eps went from \S+ to 0.5", str(eg.diff(old, config.parent)))


def test_weights_with_no_names_are_paired_by_their_place(of_modules):
    weight = R(4)
    found = of_modules(*(Fn(lambda s, x: x.sin() * s.w, w=w) for w in (weight, weight * 3)), R(4))
    assert "the unnamed data of instruction 1 (aten::mul.out) was scaled by 3" in str(found)
    assert found["run"]["first_step"]["relative_change"] == pytest.approx(2, rel=0.1)


def test_methods_and_signatures():
    methods = eg.diff(PROGRAMS / "dynamic_batch", PROGRAMS / "state_shared_by_methods")["methods"]
    assert {m["name"]: m["change"] for m in methods} == {"add": "added", "put": "added", "forward": "dropped"}
    text = str(eg.diff(PROGRAMS / "dynamic_batch", PROGRAMS / "counter_state"))
    assert "method 'forward'\n  input 0 went from float32[8, 3] at most to float32[" in text


def test_two_exports_with_other_alphas(tmp_path):
    checkpoints.export("llama", tmp_path / "a")
    checkpoints.export("llama", tmp_path / "b", alpha=32)
    found = eg.diff(tmp_path / "a/run", tmp_path / "b/run")
    assert re.search(r"settings\n  \w*alpha went from 16 to 32\n", str(found)) and "scale (alpha / rank)" in str(found)
    assert found["keys"] == []


def test_an_export_and_its_quantized_copy(tmp_path):
    checkpoints.export("llama", tmp_path)
    shutil.copytree(tmp_path / "run", tmp_path / "packed")
    eg.quantize(tmp_path / "packed", progress=False)
    found = eg.diff(tmp_path / "run", tmp_path / "packed", inputs={"input_ids": torch.arange(3, 12)[None]})
    assert found["methods"] == [] and "embed_tokens" in found["run"]["first_step"]["nearest_weight"]
    assert all(0.01 < key["values"]["relative_change"] < 0.2 for key in found["keys"])
    assert {key["key"] for key in found["keys"]} > {"model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"}


def test_two_peft_folders(tmp_path):
    other = shutil.copytree(FORMATS / "ours_1_peft", tmp_path / "other")
    config = json.loads((other / "adapter_config.json").read_text())
    changed = {"lora_alpha": 3, "target_modules": config["target_modules"][::-1], "peft_version": "99"}
    (other / "adapter_config.json").write_text(json.dumps(config | changed))
    assert str(eg.diff(FORMATS / "ours_1_peft", other)) == "settings\n  lora_alpha went from 16 to 3"


def test_the_command_exits_as_diff_does(tmp_path, capsys):
    program, (adapter, _), given = planted.plant("scaled weight", tmp_path)
    assert cli(ADAPTER, ADAPTER) == 0 and capsys.readouterr() == ("", "")
    assert cli(ADAPTER, adapter, "--json") == 1 and json.loads(capsys.readouterr().out) == eg.diff(ADAPTER, adapter)

    eg.save_ptd({"input.0": given[0], "input.1": given[1]}, tmp_path / "inputs.ptd")
    sides = PROGRAM, program, "--data", BASE, "--old-data", ADAPTER, "--new-data", adapter
    assert cli(*sides, "--inputs", tmp_path / "inputs.ptd") == 1 and "they part at" in capsys.readouterr().out
    for arguments, message in [
        ((ADAPTER, tmp_path / "absent.ptd"), "absent.ptd"),
        ((ADAPTER, __file__), "test_diff.py"),
        ((PROGRAM, ADAPTER), "give two of a kind"),
        ((ADAPTER, adapter, "--data", BASE), "takes no data"),
        ((ADAPTER, adapter, "--inputs", ADAPTER), "inputs need programs"),
        ((*sides, "--inputs", ADAPTER), "lacks the inputs 'input.0', 'input.1'"),
        ((*sides, "--inputs", tmp_path / "inputs.ptd", "--method", "other"), "no method 'other'"),
    ]:
        assert cli(*arguments) == 2 and message in capsys.readouterr().err


def test_any_trouble_exits_with_2(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "executorch_go._diff.running", None)
    monkeypatch.delattr("executorch_go._diff.running", raising=False)
    assert cli(FOLDER, FOLDER, "--inputs", ADAPTER) == 2 and "ModuleNotFoundError" in capsys.readouterr().err


def test_keys_that_were_not_given_are_not_passed_over_in_silence(capsys):
    assert cli(PROGRAM, PROGRAM, "--data", ADAPTER) == 0
    assert "the values of 17 of the keys" in capsys.readouterr().err


def test_it_streams_and_needs_no_torch(tmp_path):
    for name, last in (("old.ptd", 0), ("new.ptd", 1)):
        weight = torch.ones(2**27, dtype=torch.bfloat16)
        weight[-1] = last
        eg.save_ptd({"w": weight}, tmp_path / name)
    program, *_ = planted.plant("alpha", tmp_path)
    run_isolated(
        """
        import re, executorch_go as eg
        assert "in 1 of 134217728 elements" in str(eg.diff(*sys.argv[1:3])) and eg.diff(*sys.argv[3:])
        assert "torch" not in sys.modules
        assert int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) < 150 * 1024
        """,
        *(tmp_path / "old.ptd", tmp_path / "new.ptd", FOLDER, program.parent),
        fresh=True,
    )


def test_a_long_list_is_folded_by_layer_and_ranked(tmp_path, capsys):
    parts = {"up": lambda layer: 1.01 + (layer == 7), "down": lambda _: 1.5, "gate": lambda _: 1}
    old = {f"model.layers.{layer}.{part}": R(4) for layer in range(30) for part in parts}
    new = {key: value * parts[key.split(".")[3]](int(key.split(".")[2])) for key, value in old.items()}
    for layer in range(30):
        old[f"model.layers.{layer}.lora"], new[f"model.layers.{layer}.lora"] = torch.zeros(4), R(4)
        old[f"model.layers.{layer}.was"] = new[f"model.layers.{layer}.is"] = R(4)
    new["model.layers.17.lora"][2] = torch.nan
    for name, tensors in (("old.ptd", old), ("new.ptd", new)):
        eg.save_ptd(tensors, tmp_path / name)
    found = eg.diff(tmp_path / "old.ptd", tmp_path / "new.ptd")
    assert str(found).splitlines() == [
        "keys under 'model.': 90 changed, 30 renamed",
        "  'layers.17.lora' changed in 4 of 4 elements, to or from values that are not finite",
        "  'layers.{0-16,18-29}.lora': each of 29 changed in 4 of 4 elements, from all zeros",
        "  'layers.{0-29}.up': 30 changed by 1% to 100%, most in 'layers.7'",
        "  'layers.{0-29}.down': each of 30 was scaled by 1.5",
        "  'layers.{0-29}.was': 30 differ; for one, that in 'layers.0' was renamed to 'model.layers.0.is'",
        "For every difference, give --all, or call details().",
    ]
    assert main(["diff", str(tmp_path / "old.ptd"), str(tmp_path / "new.ptd"), "--all"]) == 1
    assert capsys.readouterr().out == found.details() + "\n" and len(found.details().splitlines()) == 121


def test_a_summary_of_unrelated_programs_fits_a_screen():
    with pytest.warns(UserWarning, match="not compared"):
        found = eg.diff(PROGRAM, PROGRAMS / "counter_state")
    assert len(str(found).splitlines()) < 24 < len(found.details().splitlines())
    assert re.search(r"and \d+ more lines", str(found))
