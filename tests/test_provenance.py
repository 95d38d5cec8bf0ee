"""Trained weights know the base and the alpha that they belong to."""

import io
import pickle
import resource
import shutil
import signal

import checkpoints
import pytest
import torch
from checkpoints import BOUNDS, batch, randomize
from safetensors.torch import load_file, save_file
from support import contents, files

import executorch_go as eg
from executorch_go._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*base is quantized")


def saved(model, folder):
    """Returns what loads each form of it into another model."""
    randomize(model).save(folder / "trained.ptd")
    model.save_peft(folder / "peft", 16)
    assert main(["convert", "--force", str(folder / "trained.ptd"), str(folder / "converted.safetensors")]) == 0
    torch.save(model.state_dict(), state := io.BytesIO())
    return [
        lambda other: other.load_adapter(folder / "trained.ptd"),
        lambda other: other.load_adapter(folder / "peft"),
        lambda other: other.load_adapter(folder / "converted.safetensors"),
        lambda other: other.load_state_dict(torch.load(io.BytesIO(state.getvalue()))),
    ]


def expect_refusals(loads, other, message):
    before = {name: each.clone() for name, each in other.state_dict().items()}
    for load in loads:
        with pytest.raises(eg.Error, match=f"would give another model: .*{message}"):
            load(other)
    torch.testing.assert_close(dict(other.state_dict()), before, rtol=0, atol=0)


def test_packing_is_part_of_the_base(run, tmp_path):
    plain = eg.load(run)
    loads = saved(plain, tmp_path)
    eg.quantize(run, progress=False)
    packed = eg.load(run)
    expect_refusals(loads, packed, "a base that is not quantized, and this one is quantized to 'int4")
    packed.load_adapter(tmp_path / "trained.ptd", other_base=True)
    packed.load_state_dict(dict(plain.state_dict()))

    loads = saved(packed, tmp_path)
    expect_refusals(loads, plain, "quantized to 'int4.*this one is not quantized")
    assert main(["convert", str(run), str(tmp_path / "expanded.ptd")]) == 0
    for load in loads:
        load(eg.load(run))
        load(eg.load(run / "train.pte", tmp_path / "expanded.ptd"))
    eg.quantize(run, algorithm="hqq_scale_only", force=True, progress=False)
    expect_refusals(loads, eg.load(run), "quantized with other options")


def test_a_base_that_differs_in_one_row_is_another(run, tmp_path):
    loads = saved(eg.load(run), tmp_path)
    copy = shutil.copytree(tmp_path / "base", tmp_path / "copy")
    for load in loads:
        load(eg.load(eg.export(copy, tmp_path / "same", **BOUNDS)))
    weights = {key: value.clone() for key, value in load_file(copy / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][0] += 1
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    other = eg.load(eg.export(copy, tmp_path / "other", **BOUNDS))
    expect_refusals(loads, other, "the base 'base', and this one has other weights")


def test_any_program_with_named_weights_knows_its_base(tmp_path):
    program, (adapter, base) = files("phi3_lora_split")
    own = shutil.copy(base, tmp_path)
    model = eg.load(program, [own, adapter])
    loads, pickled = saved(model, tmp_path), pickle.dumps(model)
    assert eg.load_ptd(tmp_path / "trained.ptd").keys() == dict(model.named_parameters()).keys()
    eg.save_ptd({key: value * 2 for key, value in eg.load_ptd(base).items()}, own)
    expect_refusals(loads, eg.load(program, [own, adapter]), "a base with other weights")
    with pytest.raises(eg.Error, match="replaced after it was pickled"):
        pickle.loads(pickled)(*[torch.ones(1, 10, dtype=torch.long)] * 2)


def test_a_state_dict_of_another_alpha_is_refused(run):
    model = eg.load(run)
    state = model.state_dict()
    state._metadata[""]["executorch_go.lora_alpha"] *= 4
    with pytest.raises(eg.Error, match=r"lora_alpha of 64\.0, and this model has 16\.0"):
        model.load_state_dict(state)


def test_another_rank_is_named_once_with_the_remedy(run, tmp_path):
    model = eg.load(run)
    wider = {name: torch.cat([each, each], dim=int("lora_B" in name)) for name, each in model.state_dict().items()}
    eg.save_ptd(wider, tmp_path / "wider.ptd")
    with pytest.raises(eg.Error, match=r"it has rank 16, and the program has rank 8.*--rank 16$") as caught:
        model.load_adapter(tmp_path / "wider.ptd")
    assert str(caught.value).count("\n") == 1


def test_a_save_that_fails_after_the_weights_leaves_the_old_folder(run, tmp_path):
    model, folder = randomize(eg.load(run)), tmp_path / "adapter"
    model.save_peft(folder)
    before = contents(folder)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        with pytest.raises(eg.Error, match=r"adapter/adapter_config\.json.*too large"):
            randomize(model).save_peft(folder, base_model_name_or_path="x" * 200_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(folder) == before


def test_an_adapter_may_have_the_checkpoints_own_module_paths(tmp_path):
    model, inputs = randomize(eg.load(checkpoints.export("gpt2", tmp_path))).eval(), batch([6])
    model.save_peft(tmp_path / "adapter")
    expected, path = model(**inputs).loss, tmp_path / "adapter/adapter_model.safetensors"
    save_file({key.replace(".transformer.", "."): value.clone() for key, value in load_file(path).items()}, path)
    randomize(model).load_adapter(tmp_path / "adapter")
    assert model(**inputs).loss == expected
