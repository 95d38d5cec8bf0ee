"""`quantize`, and the files that it writes."""

import json
import struct

import pytest
import torch
from make_programs import Fn, R, infer
from packing import DTYPES, PREFIX, by_torchao, dequantized, levels_and_scales, pack, product_files, stored_blobs
from safetensors.torch import load_file, save_file
from support import FORMATS, cli, files, inputs, run_isolated

import executorch_go as eg

PROGRAM, (ADAPTER, BASE) = files("phi3_lora_split")


def hard_weight(rows, columns, dtype):
    weight = torch.randn(rows, columns) * torch.logspace(-6, 2, rows)[:, None]
    weight[0] = 0
    weight[1] = weight[1].abs()
    # Exact ties, and magnitudes that are subnormal in one dtype or another.
    weight[2] = (torch.arange(columns) % 16 - 7.5) / 4
    weight[3] *= 1e-33
    return weight.to(dtype)


@pytest.mark.parametrize("algorithm", ["affine", "hqq_scale_only"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_levels_and_scales_are_torchaos_bit_for_bit(dtype, algorithm, tmp_path):
    for bits, columns, group in [(4, 256, 32), (4, 768, 256), (4, 21, 7), (4, 90, 0), (8, 1204, 0), (8, 128, 64)]:
        weight = hard_weight(48, columns, dtype)
        paths = product_files(tmp_path, R(1, columns).to(dtype), weight)
        packed = pack(*paths, bits=bits, group_size=group, algorithm=algorithm)
        levels, scales = levels_and_scales(stored_blobs(packed)[f"{PREFIX}w"])
        expected = by_torchao(weight, bits, group, algorithm)
        assert torch.equal(scales, expected.scale) and torch.equal(levels, expected.qdata), (bits, columns, group)
        assert torch.equal(eg.load_ptd(packed)["w"], expected.dequantize())


def test_a_last_group_may_be_short(tmp_path):
    weight = hard_weight(9, 75, torch.bfloat16)
    packed = pack(*product_files(tmp_path, R(1, 75).bfloat16(), weight))
    with eg.DataMap(packed) as data:
        assert data.keys() == ["w", "other", "blob"] and data.layout("w").sizes == (9, 75)
        data.load_into("w", loaded := torch.empty_like(weight))
        assert torch.equal(loaded, dequantized(weight)) and torch.equal(data.get("w"), loaded)
        assert data.get("other").tolist() == [0, 1, 2] and data.get("blob") == b"opaque"


def packed_keys(path):
    return {key["name"] for key in eg.inspect(path)["keys"] if "encoding" in key}


def test_the_command(tmp_path, capsys):
    output = tmp_path / "base.int4.ptd"
    assert cli("quantize", PROGRAM, BASE, "--output", output, "--bits", 4) == 0
    printed, base = capsys.readouterr(), eg.load_ptd(BASE)
    matrices = {key for key, value in base.items() if value.dim() == 2}
    assert packed_keys(output) == matrices and len(matrices) == 10 and "100%" in printed.err

    errors = {key: float((dequantized(base[key]) - base[key]).norm() / base[key].norm()) for key in matrices}
    worst = max(errors, key=errors.get)
    assert (
        "10 keys packed and 7 copied" in printed.out and f"{errors[worst]:.2%} of the norm of {worst!r}" in printed.out
    )
    assert cli("verify", PROGRAM, output, ADAPTER) == 0
    assert cli("inspect", output) == 0 and "packed as int4 in groups of 32" in capsys.readouterr().out

    expected = base | {key: dequantized(base[key]) for key in matrices}
    for name, read in (("expanded.ptd", eg.load_ptd), ("expanded.safetensors", load_file)):
        assert cli("convert", output, tmp_path / name) == 0 and not packed_keys(tmp_path / name)
        torch.testing.assert_close(read(tmp_path / name), expected, rtol=0, atol=0)


def test_any_form_of_the_data_gives_the_same_weights(tmp_path):
    program, _ = files("phi3_lora_split", tmp_path)
    expected = eg.load_ptd(pack(program, BASE, ADAPTER, bits=8))
    assert not any("lora_" in key for key in packed_keys(program.with_name("packed.ptd")))
    save_file(eg.load_ptd([BASE, ADAPTER]), tmp_path / "model.safetensors")
    torch.testing.assert_close(eg.load_ptd(pack(program, tmp_path, bits=8)), expected, rtol=0, atol=0)


def test_kept_keys_can_be_packed_later_in_another_way(tmp_path):
    program, _ = files("phi3_lora_split", tmp_path)
    first = pack(program, BASE, keep=["lm_head", "*.embed_*"]).rename(tmp_path / "first.ptd")
    assert len(packed_keys(first)) == 8
    bits = [key.get("bits") for key in eg.inspect(pack(program, first, bits=8))["keys"]]
    assert (bits.count(4), bits.count(8)) == (8, 2)


def test_only_what_is_multiplied_or_looked_up_is_packed(tmp_path):
    def forward(s, x, tokens):
        looked_up = torch.nn.functional.embedding(tokens, s.tied)
        return (
            x @ s.tied.t(),
            looked_up,
            s.left @ x.t(),
            x @ s.also_added + s.also_added,
            x @ s.sliced[:, :2],
            x * s.scaled,
        )

    weights = {name: torch.nn.Parameter(R(4, 4)) for name in ("tied", "left", "also_added", "sliced", "scaled")}
    model, given = Fn(forward, **weights), (R(4, 4), torch.tensor([1, 3]))
    exported, _ = infer(model, given, external_constants=True)
    program = tmp_path / "model.pte"
    program.write_bytes(exported.buffer)
    exported.write_tensor_data_to_file(str(tmp_path))
    packed = pack(program, *tmp_path.glob("_*.ptd"))
    assert packed_keys(packed) == {"tied", "left"}

    # Another program may read the same key in any way.
    everything = eg.load_ptd(packed) | {PREFIX + "scaled": stored_blobs(packed)[PREFIX + "left"]}
    model.load_state_dict(everything | {"scaled": everything["left"]}, strict=False)
    del everything["scaled"]
    eg.save_ptd(everything, tmp_path / "mixed.ptd")
    torch.testing.assert_close(eg.load(program, tmp_path / "mixed.ptd")(*given), model(*given))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "4 or 8, not 3"),
        ({"bits": "4"}, "bits must be an integer"),
        ({"group_size": -1}, "group size must be positive"),
        ({"algorithm": "gptq"}, "'affine' or 'hqq_scale_only'"),
        ({"keep": "lm_haed"}, "no key fits 'lm_haed'"),
        ({"keep": [3]}, "must be a str"),
        ({"keep": "*"}, "nothing to pack"),
        ({"data": None}, "give the data files"),
        ({"data": ADAPTER}, "nothing to pack"),
        ({"output": None}, "give --output"),
        ({"output": "packed.safetensors"}, "must end in .ptd"),
        ({"output": BASE, "force": True}, "one of the inputs"),
        ({"output": ADAPTER}, "exists; pass --force"),
        ({"program": BASE}, "it is a .ptd data file"),
        ({"program": files("delegated_xnnpack")[0]}, "has delegates"),
    ],
)
def test_refusals(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(eg.Error, match=message):
        eg.quantize(**({"program": PROGRAM, "data": BASE, "output": "packed.ptd", "progress": False} | options))
    assert not list(tmp_path.iterdir())


def test_a_weight_that_does_not_fit_or_is_not_finite_is_named(tmp_path):
    weight = R(40, 8)
    program, base = product_files(tmp_path, R(1, 8), weight)
    weight[17, 3] = torch.inf
    for wrong, message in [
        (weight, "row 17 of 'w' holds a NaN or an infinity"),
        (R(8, 40), r"'w' should be|\"w\" should be"),
    ]:
        eg.save_ptd({"w": wrong}, base)
        with pytest.raises(eg.Error, match=message):
            pack(program, base)
        assert not (tmp_path / "packed.ptd").exists()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("algorithm", ["affine", "hqq_scale_only"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_extreme_weight_is_packed_as_torchao_does_unless_that_overflows(dtype, algorithm, bits, tmp_path):
    weight, limits = R(3, 64).to(dtype), torch.finfo(dtype)
    program, base = product_files(tmp_path, R(1, 64).to(dtype), weight)
    output, refused = tmp_path / "packed.ptd", []
    huge = [limits.max / share for share in (1, 1.0005, 1.1, 16, 2**12)]
    for largest in [*huge, limits.tiny * 100, limits.tiny, limits.tiny * limits.eps]:
        weight[1] = torch.linspace(-1, 1, 64) * largest
        eg.save_ptd({"w": weight}, base)
        output.unlink(missing_ok=True)
        options = {"output": output, "bits": bits, "group_size": 32, "algorithm": algorithm, "progress": False}
        expected = by_torchao(weight, bits, 32, algorithm).dequantize()
        if expected.isfinite().all():
            assert eg.quantize(program, base, **options).worst_error < 0.2
            assert torch.equal(eg.load_ptd(output)["w"], expected)
            continue
        refused.append(largest)
        with pytest.raises(eg.Error, match=r"row 1 of 'w' holds a magnitude of .* overflows .*--keep"):
            eg.quantize(program, base, **options)
        assert set(tmp_path.iterdir()) == {program, base}
    assert set(refused) < set(huge) and (refused or algorithm != "affine")


@pytest.mark.parametrize(
    ("offset", "form", "value", "message"),
    [
        (0, "4s", b"GGUF", "header of its packed weight is damaged"),
        (4, "I", 3, "version 3.*upgrade executorch_go"),
        (4, "I", 2, "as 0 matrices, in version 2"),
        (36, "i", 2, "as 2 matrices, in version 1"),
        (8, "B", 3, "no known encoding"),
        (9, "B", 200, "no known encoding"),
        (12, "I", 2**31 - 1, "bytes are not those of"),
        (16, "I", 2**32 - 1, "rows of -1 columns"),
        (20, "I", 0, "groups of 0"),
    ],
)
def test_a_damaged_header_is_refused(offset, form, value, message, tmp_path):
    packed = pack(*product_files(tmp_path, R(1, 40), R(3, 40)))
    data = bytearray(packed.read_bytes())
    struct.pack_into(f"<{form}", data, data.index(b"EGPK") + offset, value)
    packed.write_bytes(data)
    with pytest.raises(eg.Error, match=f'packed.ptd.*key "w".*{message}'):
        eg.load_ptd(packed)


def test_a_key_cannot_be_both_packed_and_plain(tmp_path):
    program, base = product_files(tmp_path, R(1, 40), R(3, 40))
    with pytest.raises(eg.Error, match='"w" is in both'):
        eg.load(program, [pack(program, base), base])


@pytest.mark.usefixtures("exporter")
def test_executorch_finds_the_key_missing(tmp_path):
    program, _ = files("phi3_lora_split", tmp_path)
    output = run_isolated(
        """
        import os, support
        from executorch.extension.pybindings.portable_lib import _load_for_executorch
        os.dup2(1, 2)
        try:
            _load_for_executorch(*sys.argv[1:]).forward(support.inputs("phi3_lora_split"))
        except RuntimeError as failure:
            print("refused:", failure)
        """,
        program,
        pack(program, BASE, ADAPTER),
    )
    assert "refused:" in output and "0x20" in output


def test_the_stored_file_of_version_1_opens(tmp_path):
    """tests/data/formats/packed_1.ptd is never made again."""
    stored, base = eg.load_ptd(FORMATS / "packed_1.ptd"), eg.load_ptd(BASE)
    for key, weight in base.items():
        packing = (8, 0) if "lm_head" in key else (4, 32)
        assert torch.equal(stored[key], dequantized(weight, *packing) if weight.dim() == 2 else weight)
    assert eg.load(PROGRAM, [FORMATS / "packed_1.ptd", ADAPTER])(*inputs("phi3_lora_split")).isfinite()
    fresh = eg.quantize(PROGRAM, BASE, output=tmp_path / "fresh.ptd", keep="lm_head", progress=False).path
    old, new = stored_blobs(FORMATS / "packed_1.ptd"), stored_blobs(fresh)
    assert all(old[key] == blob for key, blob in new.items() if "lm_head" not in key)


def test_the_stored_stack_of_version_2_opens():
    """tests/data/formats/packed_2.ptd is never made again."""
    stack = torch.arange(3 * 4 * 64.0).sin().view(3, 4, 64)
    stored = eg.load_ptd(FORMATS / "packed_2.ptd")["experts"]
    torch.testing.assert_close(stored, dequantized(stack.flatten(0, 1)).view_as(stack))


def test_it_streams_without_torch(tmp_path):
    weight = R(6144, 4096)
    output = run_isolated(
        """
        import json, pathlib, re, executorch_go as eg
        def peak():
            return int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
        eg.inspect(sys.argv[1])
        before = peak()
        eg.quantize(sys.argv[1], sys.argv[2], output=sys.argv[3], bits=8, progress=False)
        print(json.dumps([peak() - before, "torch" in sys.modules]))
        """,
        *product_files(tmp_path, R(1, 4096), weight),
        tmp_path / "packed.ptd",
        fresh=True,
    )
    growth, imported_torch = json.loads(output)
    assert growth < weight.nbytes / 5 and not imported_torch
