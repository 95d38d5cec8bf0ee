"""Safetensors as a program's data, and weights that are widened as they are used."""

import json

import pytest
import torch
from checkpoints import misalign
from make_programs import Fn, R, train
from safetensors.torch import save_file
from support import assert_same, calls, files, replay

import executorch_go as eg
from executorch_go import _cli

PROGRAM, (ADAPTER, BASE) = files("phi3_lora_split")


@pytest.fixture
def sharded(tmp_path):
    """The base as the hub's cache has a checkpoint: links to blobs, beside files that are not meant."""
    folder = tmp_path / "snapshot"
    folder.mkdir()
    weights = eg.load_ptd(BASE)
    shard_of = {key: f"model-{position % 3}.safetensors" for position, key in enumerate(weights)}
    for number, shard in enumerate(set(shard_of.values())):
        save_file({key: weights[key].clone() for key in weights if shard_of[key] == shard}, tmp_path / str(number))
        (folder / shard).symlink_to(tmp_path / str(number))
    misalign(tmp_path / "0")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (folder / "consolidated.safetensors").touch()
    return folder


def test_every_loader_takes_every_form(sharded, tmp_path):
    assert _cli.main(["convert", str(ADAPTER), str(tmp_path / "adapter.safetensors")]) == 0
    (tmp_path / "single").mkdir()
    assert _cli.main(["convert", str(sharded), str(tmp_path / "single/model.safetensors")]) == 0
    (call, *_) = calls("phi3_lora_split")
    for data in (
        [sharded, ADAPTER],
        [sharded / "model.safetensors.index.json", tmp_path / "adapter.safetensors"],
        [tmp_path / "single", ADAPTER],
        [(tmp_path / "single/model.safetensors").read_bytes(), eg.MmapDataLoader(tmp_path / "adapter.safetensors")],
    ):
        replay(eg._load_for_executorch(PROGRAM, data), calls("phi3_lora_split"))
        assert_same(eg._load_program(PROGRAM, data_path=data).load_method("forward")(call["inputs"]), call["outputs"])
        assert_same(eg.load(PROGRAM, data)(*call["inputs"]).detach(), call["outputs"][0])
    assert _cli.main(["verify", str(PROGRAM), str(sharded), str(ADAPTER)]) == 0
    torch.testing.assert_close(eg.load_ptd(sharded), eg.load_ptd(BASE), rtol=0, atol=0)
    assert {key["name"] for key in eg.inspect(sharded)["keys"]} == set(eg.DataMap(sharded)) == set(eg.DataMap(BASE))


def test_a_wrong_checkpoint_gets_one_error(tmp_path):
    weights = {key: value.clone() for key, value in eg.load_ptd(BASE).items()}
    absent, other, *_ = [key for key in weights if "proj" in key]
    del weights[absent]
    save_file(weights | {other: weights[other].half()}, tmp_path / "model.safetensors")
    with pytest.raises(eg.Error) as caught:
        eg.load(PROGRAM, [tmp_path, ADAPTER])
    assert absent in str(caught.value) and other in str(caught.value)


def test_save_does_not_replace_a_shard(sharded):
    with pytest.raises(eg.Error, match="would lose"):
        eg.load(PROGRAM, [sharded, ADAPTER]).save(sharded / "model-0.safetensors")


def test_a_large_misaligned_matrix_is_read_in_place(tmp_path, kept_export):
    def make():
        frozen = torch.nn.Linear(1024, 1024, bias=False).requires_grad_(False)
        module = Fn(
            lambda s, x: s.frozen(s.trained(x)).square().mean(), frozen=frozen, trained=torch.nn.Linear(4, 1024)
        )
        return train(module, (R(3, 4),), (R(3, 4),), external_constants=True)

    folder = kept_export("large-matrix", make)
    assert _cli.main(["convert", *map(str, folder.glob("*.ptd")), str(tmp_path / "model.safetensors")]) == 0
    misalign(tmp_path / "model.safetensors")
    module = eg._load_for_executorch(folder / "model.pte", tmp_path)
    replay(module, torch.load(folder / "calls.pt"))
    (matrix,) = [each for each in module._session.weights._constants.values() if each.shape == (1024, 1024)]
    assert matrix.data_ptr() % 4 == 3


@pytest.mark.parametrize("switch", [None, "EXECUTORCH_GO_KERNELS", "EXECUTORCH_GO_PASSES"])
@pytest.mark.parametrize("rows", [3, 80])
def test_widened_weights(rows, switch, kept_export, monkeypatch):
    def loss(s, ids):
        table = s.table.float()
        x = s.trained(torch.nn.functional.embedding(ids, table))
        return torch.nn.functional.linear(torch.addmm(x, x, s.square.float()), table).square().mean()

    def make():
        module = Fn(loss, trained=torch.nn.Linear(1024, 1024))
        module.register_buffer("table", (R(1100, 1024) / 32).bfloat16())
        module.register_buffer("square", (R(1024, 1024) / 32).half())
        ids = (torch.randint(1100, (rows,)),)
        return train(module, ids, ids)

    folder = kept_export(f"widened-{rows}", make)
    if switch:
        monkeypatch.setenv(switch, "0")
    replay(eg._load_for_executorch(folder / "model.pte"), torch.load(folder / "calls.pt"))
